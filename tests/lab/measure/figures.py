"""Each measurement writes its own table into docs/figures/, so that a figure stands once and comes from a run."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from tests.lab.home import CHECKOUT

FOLDER = CHECKOUT / "docs/figures"
GAP = "   "


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in line] for line in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(GAP.join(map(str.ljust, line, widths)).rstrip() for line in cells)


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else 'an unknown CPU'}, no GPU"


def publish(name: str, text: str) -> None:
    print(f"\n{text}\n")
    (FOLDER / f"{name}.txt").write_text(f"{text}\n")
