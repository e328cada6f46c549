"""`make matrix`: every fault on every release, stock beside guarded. Writes the table in docs/coverage.md."""

from __future__ import annotations

import argparse
import json
import time

from sglang_guard.lab import figures, home
from sglang_guard.lab.cluster import GUARD, STOCK, Cluster
from sglang_guard.lab.scenarios import SCENARIOS, Fleet, honest_answers
from sglang_guard.policy.releases import TESTED

_RESULTS = home.HOME / "matrix.json"
_BAD = ("leaks", "hangs", "crashes", "hits", "says 1024", "differ")
_HONEST = "Honest requests: answers against stock's"


def measure(release: str) -> dict[str, list[str]]:
    """Stock's outcome and the guard's, by fault."""
    outcomes: dict[str, list[str]] = {str(scenario.__doc__): [] for scenario in SCENARIOS}
    answers = []
    for launcher, flags in ((STOCK, ""), (GUARD, "--guard-pool clamp")):
        print(f"{release}: {launcher[-1]}", flush=True)
        with Cluster(release, launcher=launcher) as cluster:
            fleet = Fleet(cluster, flags)
            answers.append(honest_answers(fleet.pair))
            for scenario in SCENARIOS:
                outcomes[str(scenario.__doc__)].append(outcome := fleet.run(scenario))
                print(f"  {time.strftime('%X')} {scenario.__name__}: {outcome}", flush=True)
    return {**outcomes, _HONEST: ["correct", "correct" if answers[0] == answers[1] else "differ"]}


def render(results: dict[str, dict[str, list[str]]]) -> str:
    def mark(outcome: str) -> str:
        return f"**{outcome}**" if outcome in _BAD else outcome

    rows = []
    for fault in results[TESTED[-1]]:
        stock, guarded = zip(*(results[release][fault] for release in TESTED), strict=True)
        if not set(stock) & set(_BAD) and not set(guarded) & set(_BAD):
            remedy = ""
        elif stock[-1] in _BAD:
            remedy = "neither" if guarded[-1] in _BAD else "only the guard"
        else:
            remedy = "only an upgrade" if set(guarded) & set(_BAD) else "either"
        cells = [f"{mark(old)} / {mark(new)}" for old, new in zip(stock, guarded, strict=True)]
        rows.append([fault, *cells, remedy])
    return figures.table(["Stock / guarded", *TESTED, "Fixed by"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TESTED, help="measure these again; keep the last run's others")
    only = parser.parse_args().only
    results = json.loads(_RESULTS.read_text()) if only and _RESULTS.exists() else {}
    for release in only or TESTED:
        results[release] = measure(release)
        _RESULTS.write_text(json.dumps(results))
    if missing := [release for release in TESTED if release not in results]:
        raise SystemExit(f"The table is unchanged: not yet measured on {', '.join(missing)}.")
    figures.publish("coverage.md", "matrix", render(results))


if __name__ == "__main__":
    main()
