"""The data of the report's plot: for each kind of prefix, the times in which its requests were answered."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from sglang_guard.inspect.findings import Finding


def of(findings: Sequence[Finding]) -> dict[str, Any] | None:
    """The ticks are round numbers around all but the slowest few, which would squeeze the rest into a corner."""
    times = next((each.data["first_token_ms"] for each in findings if "first_token_ms" in each.data), None)
    if not times:
        return None
    ordered = sorted(value for values in times.values() for value in values)
    low, high = ordered[0], max(ordered[len(ordered) * 97 // 100], ordered[0] + 1)
    power = 10 ** math.floor(math.log10((high - low) / 8))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if 8 * power * factor >= high - low)
    return {
        "times": times,
        "ticks": [step * each for each in range(math.floor(low / step), math.ceil(high / step) + 1)],
    }
