"""The coordinates of the report's plot: for each kind of prefix, the share of requests answered within each time."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sglang_guard.inspect.findings import Finding

_FRAME = _LEFT, _RIGHT, _TOP, _BOTTOM = 60, 730, 40, 290


@dataclass(frozen=True)
class Plot:
    columns: list[tuple[float, str]]  # where each line of the grid is, and its label
    rows: list[tuple[float, str]]
    lines: dict[str, list[tuple[float, float]]]  # by the kind of prefix
    frame: tuple[int, int, int, int] = _FRAME


def of(findings: Sequence[Finding]) -> Plot | None:
    times: Mapping[str, Sequence[float]]
    times = next((each.data["first_token_ms"] for each in findings if "first_token_ms" in each.data), {})
    if not times:
        return None
    ticks = _ticks([value for values in times.values() for value in values])

    def x(milliseconds: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (milliseconds - ticks[0]) / (ticks[-1] - ticks[0]), 1)

    def y(share: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * share, 1)

    lines = {
        kind: [(x(value), y(rank / len(values))) for rank, value in enumerate(sorted(values), 1) if value <= ticks[-1]]
        for kind, values in times.items()
    }
    shares = (0, 0.25, 0.5, 0.75, 1)
    return Plot([(x(tick), f"{tick:,g}") for tick in ticks], [(y(share), f"{share:.0%}") for share in shares], lines)


def _ticks(times: Sequence[float]) -> list[float]:
    """Round numbers around all but the slowest few, which would squeeze the rest into a corner."""
    ordered = sorted(times)
    low, high = ordered[0], max(ordered[len(ordered) * 97 // 100], ordered[0] + 1)
    power = 10 ** math.floor(math.log10((high - low) / 8))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if 8 * power * factor >= high - low)
    return [step * number for number in range(math.floor(low / step), math.ceil(high / step) + 1)]
