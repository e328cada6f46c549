"""Judges the records of a gateway's export. A record is a list of cells, from a table's row or a JSON object."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from sglang_guard.inspect.exposure import columns, values
from sglang_guard.inspect.exposure.account import Account, Lines, Question, Request
from sglang_guard.inspect.exposure.period import DAY
from sglang_guard.inspect.exposure.times import CLOCK_ONLY
from sglang_guard.inspect.exposure.values import Outcome
from sglang_guard.inspect.findings import BadInput

Cells = Sequence[Any]


class Layout:
    """Where the records that have these column names keep what."""

    def __init__(self, names: Sequence[str], question: Question) -> None:
        self.names = [name.strip() for name in names]
        self.places = places = columns.find(names, question.chosen)
        self.fields = {name: found for name in question.fields if (found := columns.named(names, name))}
        self.lengths = [*places.get("tokens", ()), *places.get("total", ())] if "tokens" in places else []
        self.extras = [place for role in ("cache_read", "cache_write", "added") for place in places.get(role, ())]

    def report_to(self, account: Account) -> None:
        """Note the columns in use."""
        account.fields.update(self.fields)
        for role, places in self.places.items():
            account.columns.setdefault(role, self.names[places[0]])

    def filled(self, role: str, cells: Cells) -> Iterator[tuple[str, Any]]:
        """The name and value of each column of a role that is not blank in this record, best first."""
        for place in self.places.get(role, ()):
            if not values.is_blank(cells[place]):
                yield self.names[place], cells[place]

    def cell(self, role: str, cells: Cells) -> Any:
        return next((value for _, value in self.filled(role, cells)), None)

    def counts(self, role: str, cells: Cells) -> list[tuple[str, int]]:
        """As `filled`, for the cells that hold a count above 0."""
        found = []
        for name, value in self.filled(role, cells):
            with contextlib.suppress(ValueError):
                found.append((name, values.count(value) or 0))
        return [pair for pair in found if pair[1]]

    def time(self, cells: Cells) -> Any:
        time = self.cell("time", cells)
        return f"{self.cell('date', cells)} {time}" if isinstance(time, str) and CLOCK_ONLY.fullmatch(time) else time


class Gateway:
    """Give each record to `passes`, and to `judge` if it does not. Call `finish` after the last."""

    def __init__(self, account: Account, question: Question) -> None:
        self._account, self._question, self._timeline = account, question, account.timeline
        self._last: tuple[int, Layout, Cells] | None = None

    def passes(self, line: int, layout: Layout, cells: Cells) -> bool:
        """Count a record that is short however its columns are read. Nearly all are, so this is the hot path."""
        if not self._timeline.due:
            return False
        try:
            size = 0
            for place in layout.lengths:
                cell = cells[place]
                if type(cell) is int and cell > 0:
                    count = cell
                else:
                    count = int(cell) if type(cell) is str and cell.isdigit() else values.count(cell) or 0
                if count > size:
                    size = count
                elif not size:  # the best column is blank, and a total alone is no count
                    return False
            for place in layout.extras:
                size += values.count(cells[place]) or 0
        except ValueError:
            return False
        if not (layout.lengths and size <= self._question.limit):
            return False
        if self._question.where and not self._question.selects(self._fields(line, layout, cells)):
            self._account.excluded += 1
        self._account.requests += 1
        self._timeline.due -= 1
        self._last = line, layout, cells
        return True

    def judge(self, line: int, layout: Layout, cells: Cells, uncounted: Lines) -> Request | None:
        """The request, if it is too long. One without a count goes to `uncounted`."""
        account, question = self._account, self._question
        account.requests += 1
        self._last = line, layout, cells
        if self._timeline.due:
            self._timeline.due -= 1
        else:
            self._timeline.note(line, layout.time(cells))
        fields = self._fields(line, layout, cells)
        selected = question.selects(fields)
        account.excluded += not selected
        if selected is False:
            return None
        output = layout.cell("output", cells)
        outcome = values.outcome(layout.cell("status", cells), output)
        try:
            tokens = self._length(line, layout, cells)
        except ValueError:
            if outcome is not Outcome.REFUSED:
                account.unreadable["the token count is not a whole number"].add(line)
            return None
        if not tokens:  # gateways write 0 for a stream without usage
            if selected and outcome is not Outcome.REFUSED and self._may_be_in_period(layout, cells):
                uncounted.add(line)
            return None
        if tokens <= question.limit:
            return None
        self._check_agreement(line, layout, cells, outcome)
        if values.decimal_reading(layout.cell("tokens", cells)) <= question.limit:
            account.doubtful.add(line)
        return Request(line, layout.cell("id", cells), layout.time(cells), tokens, outcome, fields)

    def finish(self) -> None:
        if self._last:
            self._timeline.note(self._last[0], self._last[1].time(self._last[2]))

    def _fields(self, line: int, layout: Layout, cells: Cells) -> dict[str, Any]:
        fields = {}
        for name, places in layout.fields.items():
            fields[name] = cells[places[0]]
            for other in places[1:]:
                if cells[other] != fields[name]:
                    both = f"{layout.names[places[0]]!r} and {layout.names[other]!r}"
                    raise self._ambiguous(line, f"{name!r} could mean {both}, which differ; give the whole name")
        return fields

    def _length(self, line: int, layout: Layout, cells: Cells) -> int:
        """The whole prompt's tokens, or 0. Columns that disagree on whether it was too long are bad input."""
        limit = self._question.limit
        values.count(layout.cell("tokens", cells))  # ValueError unless the best column can be read
        counts = layout.counts("tokens", cells)
        name, tokens = counts[0] if counts else (layout.names[layout.lengths[0]] if layout.lengths else "", 0)
        tokens += sum(values.count(value) or 0 for _, value in layout.filled("added", cells))
        others = counts[1:]
        totals, outputs = layout.counts("total", cells), layout.counts("output", cells)
        by_total = totals[0][1] - sum(count for _, count in outputs[:1]) if totals else None
        parts = [found[0] for role in ("cache_read", "cache_write") if (found := layout.counts(role, cells))]
        if cached := sum(count for _, count in parts):
            included = columns.includes_cached(name, parts[0][0])
            if included is False or cached > tokens or (by_total or 0) >= tokens + cached:
                tokens, others = tokens + cached, [(other, count + cached) for other, count in others]
            elif included is None and by_total is None:
                others.append(("+".join([name, *dict(parts)]), tokens + cached))
        if by_total and outputs and 0 < tokens <= limit:
            others.append((totals[0][0], by_total))
        for other, count in others:
            if (count > limit) != (tokens > limit):
                both = f"{tokens:,} tokens by {name!r} and {count:,} by {other!r}"
                raise self._ambiguous(line, f"the prompt has {both}; choose with --tokens-column")
        return tokens

    def _check_agreement(self, line: int, layout: Layout, cells: Cells, outcome: Outcome) -> None:
        """A long request stays off the list only if no other column would put it there."""
        if outcome is Outcome.REFUSED:
            (best, _), *others = layout.filled("status", cells)
            for name, status in others:
                if values.outcome(status, None) is Outcome.ANSWERED:
                    both = f"failed by {best!r} and succeeded by {name!r}"
                    raise self._ambiguous(line, f"the request {both}; choose with --status-column")
        if not self._may_be_in_period(layout, cells):
            (best, _), *others = layout.filled("time", cells)
            time = self._timeline.clock.peek(layout.time(cells))[0]
            for name, value in others:  # a start and an end, or a date and a time, lie close together
                if any(self._inside(other) and abs(other - time) > DAY for other in self._timeline.clock.peek(value)):
                    both = f"outside the period by {best!r} and inside it by {name!r}"
                    raise self._ambiguous(line, f"the request is {both}; choose with --time-column")

    def _may_be_in_period(self, layout: Layout, cells: Cells) -> bool:
        times = self._timeline.clock.peek(layout.time(cells)) if self._question.has_period else ()
        return not times or any(map(self._inside, times))

    def _inside(self, time: float) -> bool:
        return self._question.since <= time <= self._question.until

    def _ambiguous(self, line: int, cause: str) -> BadInput:
        return BadInput(f"{self._account.file.name}, line {line}: {cause}")
