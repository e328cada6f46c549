"""`make matrix`: every fault on every release, stock beside guarded. Writes the table in docs/coverage.md."""

from __future__ import annotations

import argparse
import json
import secrets
import tempfile
import time
from pathlib import Path
from typing import Any

from sglang_guard import inspect
from sglang_guard.policy.releases import TESTED
from tests.lab import figures
from tests.lab.cluster import GUARD, STOCK, Cluster
from tests.lab.scenarios import NEEDS, SCENARIOS, Fleet, honest_answers

_RESULTS = Path(inspect.__file__).with_name("coverage.json")  # `sglang-guard audit` reads it
_BAD = ("leaks", "hangs", "crashes", "hits", "says 1024", "differ")
_FLAGS = "--guard-pool clamp --guard-scrub on --guard-kv-digest on --guard-tenant-source authorization"
_HONEST = "Honest requests: answers against stock's"


def measure(release: str) -> dict[str, list[str]]:
    """Stock's outcome and the guard's, by fault."""
    outcomes: dict[str, list[str]] = {scenario.__name__: [] for scenario in SCENARIOS}
    answers = []
    with tempfile.NamedTemporaryFile("w") as secret:
        print(secrets.token_hex(32), file=secret, flush=True)
        for launcher, flags in ((STOCK, ""), (GUARD, f"{_FLAGS} --guard-tenant-secret-file {secret.name}")):
            print(f"{release}: {launcher[-1]}", flush=True)
            with Cluster(release, launcher=launcher) as cluster:
                fleet = Fleet(cluster, flags)
                answers.append(honest_answers(fleet.pair))
                for scenario in SCENARIOS:
                    outcomes[scenario.__name__].append(outcome := fleet.run(scenario))
                    print(f"  {time.strftime('%X')} {scenario.__name__}: {outcome}", flush=True)
    return {**outcomes, "honest": ["correct", "correct" if answers[0] == answers[1] else "differ"]}


def record(release: str, outcomes: dict[str, list[str]]) -> dict[str, Any]:
    """Merge one release's outcomes into the stored ones, and return them all."""
    stored = json.loads(_RESULTS.read_text())["faults"]
    faults: dict[str, Any] = {}
    for name, title in {**{scenario.__name__: scenario.__doc__ for scenario in SCENARIOS}, "honest": _HONEST}.items():
        faults[name] = {"title": title, **({"needs": NEEDS[name]} if name in NEEDS else {})}
        for side, outcome in zip(("stock", "guarded"), outcomes[name], strict=True):
            known = {**stored.get(name, {}).get(side, {}), release: outcome}
            faults[name][side] = {each: known[each] for each in TESTED if each in known}
    _RESULTS.write_text(json.dumps({"bad": _BAD, "faults": faults}, indent=1) + "\n")
    return faults


def render(faults: dict[str, Any]) -> str:
    def mark(outcome: str) -> str:
        return f"**{outcome}**" if outcome in _BAD else outcome

    rows = []
    for fault in faults.values():
        stock, guarded = ([fault[side].get(release, "not run") for release in TESTED] for side in ("stock", "guarded"))
        if not set(stock) & set(_BAD) and not set(guarded) & set(_BAD):
            remedy = ""
        elif stock[-1] in _BAD:
            remedy = "neither" if guarded[-1] in _BAD else "only the guard"
        else:
            remedy = "only an upgrade" if set(guarded) & set(_BAD) else "either"
        if "needs" in fault:
            remedy += f", with `--guard-{fault['needs'].replace('_', '-')}`"
        cells = [f"{mark(old)} / {mark(new)}" for old, new in zip(stock, guarded, strict=True)]
        rows.append([fault["title"], *cells, remedy])
    return figures.table(["Stock / guarded", *TESTED, "Fixed by"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TESTED, help="measure these again; keep the last run's others")
    for release in parser.parse_args().only or TESTED:
        faults = record(release, measure(release))
    figures.publish("coverage.md", "matrix", render(faults))


if __name__ == "__main__":
    main()
