"""The probe's statistics. SciPy is slow to import, so it is loaded when it is first needed."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

# A clean service reaches this at most once in 10,000 looks. The tests are exact, and hold for any kind of noise.
CERTAIN = 1e-4
CONFIDENCE = 0.99


def more_often(suspect: int, control: int, trials: int) -> float:
    """The p-value of Fisher's one-sided test, for two counts out of `trials` each."""
    from scipy.stats import fisher_exact

    return float(fisher_exact([[suspect, trials - suspect], [control, trials - control]], alternative="greater")[1])


def faster(suspect: Sequence[float], control: Sequence[float]) -> float:
    """The p-value of the one-sided Kolmogorov-Smirnov test."""
    from scipy.stats import ks_2samp

    return float(ks_2samp(suspect, control, alternative="greater").pvalue)


def lead(suspect: Sequence[float], control: Sequence[float]) -> tuple[float, float]:
    """By how much `suspect` is smaller (Hodges-Lehmann), and an upper confidence bound on that."""
    gaps = sorted(slow - quick for quick in suspect for slow in control)
    spread = math.sqrt(len(gaps) * (len(suspect) + len(control) + 1) / 12)  # of the Mann-Whitney statistic
    rank = math.ceil(len(gaps) / 2 + statistics.NormalDist().inv_cdf(CONFIDENCE) * spread)
    return statistics.median(gaps), gaps[min(rank, len(gaps) - 1)]
