"""`make matrix`: every fault on every release, stock beside guarded.

The context is 1024 tokens, prefill's pool 512 and decode's 1400. The transfer is Mooncake over TCP, and the guard has
no flag but `--guard-pool clamp`. Lost copies run on a pair with pages of 16, two prefill ranks, HiCache and frequent
retractions. Slips in SGLang's bookkeeping run on ordinary servers.
"""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import json
import tempfile
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from sglang_guard import inspect
from sglang_guard.policy.releases import TESTED
from tests.lab.cluster.processes import GUARD, STOCK, Cluster
from tests.lab.cluster.shapes import EVERYWHERE, SHAPES, Shape
from tests.lab.faults import slip_traffic
from tests.lab.faults.scenarios import (
    COPY_SCENARIOS,
    SCENARIOS,
    CopyFleet,
    CopyScenario,
    Fleet,
    honest_answers,
)
from tests.lab.faults.slip_traffic import Slips
from tests.lab.faults.slips import Slip
from tests.lab.measure import figures

_RESULTS = Path(inspect.__file__).with_name("coverage.json")  # `sglang-guard audit` reads it
_BAD = ("leaks", "hangs", "crashes", "hits", "says 1024", "differ")
_FLAGS = "--guard-pool clamp"
_HONEST = "Honest requests: answers against stock's"
_TITLES = {scenario.__name__: scenario.__doc__ for scenario in (*SCENARIOS, *COPY_SCENARIOS)}
_TITLES |= {slip.name.lower(): slip.value[0].upper() + slip.value[1:] for slip in Slip} | {"honest": _HONEST}
_NOT_RUN = "not run"
_LEGEND = """\
A number is the HTTP status of a refusal. LEAKS means HTTP 200 with an answer that changes with other tenants' traffic.
HANGS means no answer in 4 s, and CRASHES that a scheduler dies. On stock, n=2 may do either.
"""


def measure(release: str, names: Collection[str]) -> dict[str, list[str]]:
    """Stock's outcome and the guard's for these faults, on no more workers than they need."""
    outcomes = _on_fleet(release, names) | _on_pair(
        release, [each for each in COPY_SCENARIOS if each.__name__ in names]
    )
    for shape in (Shape(), *(shape for shape in SHAPES.values() if set(shape.slips) - set(EVERYWHERE))):
        slips = [slip for slip in shape.slips if slip.name.lower() in names and slip.name.lower() not in outcomes]
        outcomes |= _with_slips(dataclasses.replace(shape, release=release), slips) if slips else {}
    return outcomes


def _show(name: str, outcome: str) -> str:
    print(f"  {time.strftime('%X')} {name}: {outcome}", flush=True)
    return outcome


def _on_fleet(release: str, names: Collection[str]) -> dict[str, list[str]]:
    chosen = [scenario for scenario in SCENARIOS if scenario.__name__ in names]
    if not chosen and "honest" not in names:
        return {}
    outcomes: dict[str, list[str]] = {scenario.__name__: [] for scenario in chosen}
    answers = []
    for launcher, flags in ((STOCK, ""), (GUARD, _FLAGS)):
        print(f"{release}: {launcher[-1]}", flush=True)
        with Cluster(release, launcher=launcher) as cluster:
            fleet = Fleet(cluster, flags)
            answers.append(honest_answers(fleet.pair))
            for scenario in chosen:
                outcomes[scenario.__name__].append(_show(scenario.__name__, fleet.run(scenario)))
    return {**outcomes, "honest": ["correct", "correct" if answers[0] == answers[1] else "differ"]}


def _on_pair(release: str, chosen: Sequence[CopyScenario]) -> dict[str, list[str]]:
    outcomes: dict[str, list[str]] = {scenario.__name__: [] for scenario in chosen}
    for launcher, flags in ((STOCK, ""), (GUARD, _FLAGS)) if chosen else ():
        print(f"{release}: {launcher[-1]}", flush=True)
        with tempfile.TemporaryDirectory() as folder, Cluster(release, launcher=launcher) as cluster:
            fleet = CopyFleet(cluster, flags, chosen, Path(folder))
            for scenario in chosen:
                outcomes[scenario.__name__].append(_show(scenario.__name__, scenario(fleet)))
    return outcomes


def _with_slips(shape: Shape, slips: Sequence[Slip]) -> dict[str, list[str]]:
    outcomes: dict[str, list[str]] = {slip.name.lower(): [] for slip in slips}
    shape = dataclasses.replace(shape, flags=shape.flags.replace("--hicache-storage-backend file", ""))
    with tempfile.TemporaryDirectory() as folder, Cluster(shape.release) as cluster:
        switch, asked = Slips(Path(folder)), slip_traffic.bodies("matrix")
        servers = [shape.start(cluster, Path(folder), switch.env, launcher) for launcher in (STOCK, GUARD)]
        cluster.wait()
        right = slip_traffic.right_answers(servers[0][0], asked)
        for slip, (server, worker) in itertools.product(slips, servers):
            replies = slip_traffic.run(server, worker, switch, slip, asked)
            worst = max(reply.verdict for reply in replies.values())
            outcome = "leaks" if slip_traffic.wrong(replies, right) else "correct" if worst == 200 else str(worst)
            outcomes[slip.name.lower()].append(_show(slip.name, outcome))
    return outcomes


def record(release: str, outcomes: dict[str, list[str]]) -> dict[str, Any]:
    """Merge what was measured on one release into the stored outcomes, and return them all."""
    stored = json.loads(_RESULTS.read_text())["faults"]
    faults: dict[str, Any] = {}
    for name, title in _TITLES.items():
        faults[name] = {"title": title}
        for index, side in enumerate(("stock", "guarded")):
            known = stored.get(name, {}).get(side, {}) | ({release: outcomes[name][index]} if name in outcomes else {})
            faults[name][side] = {each: known.get(each, _NOT_RUN) for each in TESTED}
    _RESULTS.write_text(json.dumps({"bad": _BAD, "faults": faults}, indent=1) + "\n")
    return faults


def render(faults: dict[str, Any]) -> str:
    def mark(outcome: str) -> str:
        return outcome.upper() if outcome in _BAD else outcome

    rows = []
    for fault in faults.values():
        stock, guarded = ([fault[side][release] for release in TESTED] for side in ("stock", "guarded"))
        if not set(stock) & set(_BAD) and not set(guarded) & set(_BAD):
            remedy = ""
        elif stock[-1] in _BAD:
            remedy = "neither" if guarded[-1] in _BAD else "only the guard"
        else:
            remedy = "only an upgrade" if set(guarded) & set(_BAD) else "either"
        cells = [
            _NOT_RUN if old == _NOT_RUN else f"{mark(old)} / {mark(new)}"
            for old, new in zip(stock, guarded, strict=True)
        ]
        rows.append([fault["title"], *cells, remedy])
    return f"{_LEGEND}\n{figures.table(['Stock / guarded', *TESTED, 'Fixed by'], rows)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TESTED, default=TESTED, help="measure only these releases")
    parser.add_argument("--faults", nargs="+", choices=_TITLES, default=_TITLES, help="measure only these rows")
    parser.epilog = "Whatever is not measured keeps its stored result."
    options = parser.parse_args()
    for release in options.only:
        figures.publish("matrix", render(record(release, measure(release, options.faults))))


if __name__ == "__main__":
    main()
