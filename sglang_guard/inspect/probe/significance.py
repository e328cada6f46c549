"""The probe's statistics. Both tests compare two samples of one size, for which each has an exact closed form."""

from __future__ import annotations

import bisect
import math
import statistics
from collections.abc import Sequence

# A clean service reaches this at most once in 10,000 looks. The tests are exact, and hold for any kind of noise.
CERTAIN = 1e-4
CONFIDENCE = 0.99


def more_often(suspect: int, control: int, trials: int) -> float:
    """The p-value of Fisher's one-sided test, for two counts out of `trials` each: a hypergeometric tail."""
    total = suspect + control
    ways = sum(math.comb(trials, count) * math.comb(trials, total - count) for count in range(suspect, total + 1))
    return ways / math.comb(2 * trials, total)


def faster(suspect: Sequence[float], control: Sequence[float]) -> float:
    """The p-value of the one-sided Kolmogorov-Smirnov test, by Gnedenko and Korolyuk's formula."""
    size, slower = len(suspect), sorted(control)
    ahead = max(0, *(rank - bisect.bisect_right(slower, time) for rank, time in enumerate(sorted(suspect), 1)))
    return math.comb(2 * size, size - ahead) / math.comb(2 * size, size)


def lead(suspect: Sequence[float], control: Sequence[float]) -> tuple[float, float]:
    """By how much `suspect` is smaller (Hodges-Lehmann), and an upper confidence bound on that."""
    gaps = sorted(slow - quick for quick in suspect for slow in control)
    spread = math.sqrt(len(gaps) * (len(suspect) + len(control) + 1) / 12)  # of the Mann-Whitney statistic
    rank = math.ceil(len(gaps) / 2 + statistics.NormalDist().inv_cdf(CONFIDENCE) * spread)
    return statistics.median(gaps), gaps[min(rank, len(gaps) - 1)]
