"""Which stretches of time a file covers, and which parts of a period no file does."""

from __future__ import annotations

import itertools
import math
import re
import statistics
from collections.abc import Iterable

from sglang_guard.inspect.exposure.times import Clock

Span = tuple[float, float]
MINUTE, DAY = 60, 86_400
# Reading a time costs more than the rest of a record, so the step between samples grows by one after this many records.
SAMPLE_ALL = 2000
_HOLE = 100  # a pause of over a day and this many times the median means that records are missing


class Timeline:
    """The times of one file's records. Call `settle` after the last."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.due = 0  # how many records may pass before the next one is to be noted
        self.unclear = ""  # the first date that reads two ways
        self.spans: list[Span] = []
        self.slack: float = MINUTE  # how long the file may plausibly be silent
        self._samples: list[tuple[float, float]] = []
        self._records = 0

    def read(self, line: int, value: object) -> tuple[float, float] | None:
        """As `Clock.read`."""
        times = self.clock.read(value)
        if times and times[0] != times[1] and not self.unclear:
            self.unclear = f"line {line}: {re.sub(r'[^0-9/ :.-]', '', str(value)[:40]).strip()!r}"
        return times

    def note(self, line: int, value: object) -> None:
        """Take a record's time as a sample."""
        self.due = self._records // SAMPLE_ALL
        self._records += self.due + 1
        if times := self.read(line, value):
            self._samples.append(times)

    def settle(self) -> None:
        times = [] if self.clock.may_be_relative else sorted({pair[self.clock.day_first] for pair in self._samples})
        self._samples = []
        pauses = [after - before for before, after in itertools.pairwise(times)]
        hole = max(DAY, _HOLE * statistics.median_low(pauses or [0]))
        self.slack = min(max([MINUTE, *(2 * pause for pause in pauses if pause <= hole)]), DAY)
        for time in times:
            if self.spans and time - self.spans[-1][1] <= hole:
                self.spans[-1] = self.spans[-1][0], time
            else:
                self.spans.append((time, time))


def uncovered(timelines: Iterable[Timeline], since: float, until: float) -> list[Span]:
    """The parts of the period that no file covers. Without one of its bounds, it reaches as far as the files do."""
    spans = sorted((first, last, timeline.slack) for timeline in timelines for first, last in timeline.spans)
    if not spans:
        return [(since, until)]
    begin = since if math.isfinite(since) else min(spans[0][0], until)
    end = until if math.isfinite(until) else max(since, *(last for _, last, _ in spans))
    gaps, reached, covered = [], begin, -math.inf
    for first, last, slack in [*spans, (math.inf, math.inf, 0)]:
        if covered < end and first - slack > max(covered, begin):
            gaps.append((reached, min(first, end)))
            if first >= end:
                break
        reached, covered = max(reached, last), max(covered, last + slack)
    return gaps
