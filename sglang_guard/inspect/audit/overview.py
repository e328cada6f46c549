"""The fleet at a glance: its workers against the protections. Workers that are alike share a column."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sglang_guard.inspect.findings import printable
from sglang_guard.inspect.protections import is_gap
from sglang_guard.inspect.status import State
from sglang_guard.inspect.worker import Worker


class Overview(NamedTuple):
    columns: dict[str, str]  # each heading, and the workers that it stands for
    rows: dict[str, list[str]]  # each protection's states. A gap is in capitals.

    def lines(self) -> Iterator[str]:
        table = [["protection", *self.columns], *([printable(name), *cells] for name, cells in self.rows.items())]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
        yield from ("", *(f"{heading}: {printable(names)}" for heading, names in self.columns.items()), "")


def of(workers: Sequence[Worker]) -> Overview:
    names = list(dict.fromkeys(name for worker in workers for name in worker.states()))
    alike: dict[tuple[str, ...], list[str]] = {}
    for worker in workers:
        cells = (_cell(name, worker.state(name)) for name in names)
        alike.setdefault((worker.role or "unknown", *cells), []).append(worker.name)
    columns = {f"{number} {key[0]}": ", ".join(alike[key]) for number, key in enumerate(alike, 1)}
    return Overview(columns, {name: [key[place] for key in alike] for place, name in enumerate(names, 1)})


def _cell(name: str, state: State) -> str:
    return "-" if state is State.IDLE else state.value.upper() if is_gap(name, state) else state.value
