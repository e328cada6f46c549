"""Measurements write their own tables into docs/, so that each figure stands once and comes from a run."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from tests.lab.home import CHECKOUT


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else 'an unknown CPU'}, no GPU"


def publish(page: str, name: str, text: str) -> None:
    """Print the text, and put it between <!-- name --> and <!-- /name --> in the page."""
    print(f"\n{text}\n")
    path = CHECKOUT / "docs" / page
    before, opening, rest = path.read_text().partition(f"<!-- {name} -->\n")
    _, closing, after = rest.partition(f"<!-- /{name} -->")
    if not closing:
        raise SystemExit(f"{path} has no '{name}' block")
    path.write_text(f"{before}{opening}{text}\n{closing}{after}")
