"""The faults that a release was measured to have, from the data that `make matrix` writes."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator
from importlib import resources
from typing import Any

from sglang_guard.inspect.audit.worker import Worker
from sglang_guard.inspect.findings import Finding, Result

# Each depends on this worker's own flags, and has a check of its own.
_CHECKED_APART = frozenset({"advertised_limit", "auto_truncate", "late_write"})
_CACHE_OUTCOME = "hits"
_CHECKS = ("admission", "receipt", "skip")


@functools.cache
def _data() -> dict[str, Any]:
    return dict(json.loads(resources.files("sglang_guard.inspect").joinpath("coverage.json").read_bytes()))


def releases() -> list[str]:
    """Oldest first."""
    return list(next(iter(_data()["faults"].values()))["stock"])


def _open_faults(worker: Worker, release: str) -> Iterator[dict[str, Any]]:
    guarded = all(worker.enforces(check) for check in _CHECKS)
    for name, row in _data()["faults"].items():
        needs = row.get("needs")
        outcome = row["guarded" if guarded and (not needs or worker.has(needs)) else "stock"].get(release)
        if outcome in _data()["bad"] and outcome != _CACHE_OUTCOME and name not in _CHECKED_APART:
            yield {"fault": name, "title": row["title"].replace("`", ""), "outcome": outcome, "needs": needs}


def _in_words(faults: list[dict[str, Any]]) -> str:
    by_outcome: dict[str, list[str]] = {}
    for fault in faults:
        by_outcome.setdefault(fault["outcome"], []).append(fault["title"])
    return " ".join(f"It {outcome}: {'; '.join(titles)}." for outcome, titles in by_outcome.items())


def check(worker: Worker) -> Iterator[Finding]:
    """The release, and its hand-off faults that stay open on this worker."""
    release = ".".join(map(str, worker.release))
    if release not in releases():
        detail = f"SGLang {worker.version} has not been measured." if worker.version else "The release is not known."
        remedy = f"Run one of {', '.join(releases())}." if worker.version else "Give --release, or the worker's URL."
        yield Finding("release", Result.INCONCLUSIVE, detail, remedy)
        return
    if worker.version_doubt or worker.version != release:
        detail = f"Judged as {release}, but {worker.version_doubt or f'{worker.version} has not been measured'}."
        yield Finding("release", Result.INCONCLUSIVE, detail, f"If it serves as that does, give --release {release}.")
    if not worker.hands_off:
        yield Finding("faults", Result.NOT_RUN, f"SGLang {release}. Its known faults are in the hand-off.")
        return
    faults = list(_open_faults(worker, release))
    data = {"release": release, "faults": faults}
    flags = sorted({f"--guard-{fault['needs'].replace('_', '-')}" for fault in faults if fault["needs"]})
    if not faults:
        yield Finding("faults", Result.PASS, f"No known fault of SGLang {release} is open.", data=data)
    elif all(worker.enforces(check) for check in _CHECKS):
        # The guard is doing all that it does by default, so this is a choice to weigh and not a misconfiguration.
        detail = f"SGLang {release}: the guard's settings leave some faults open. {_in_words(faults)}"
        yield Finding("faults", Result.NOTE, detail, f"Turn on {' and '.join(flags)}." if flags else "", data=data)
    elif worker.guard_doubt:
        detail = f"SGLang {release}, unless it is guarded. {_in_words(faults)}"
        yield Finding("faults", Result.INCONCLUSIVE, detail, data=data)
    else:
        remedy = ", with ".join(["Run the guard in enforce mode", *filter(None, [" and ".join(flags)])])
        newest = releases()[-1]
        if left := sum(_data()["faults"][fault["fault"]]["stock"][newest] in _data()["bad"] for fault in faults):
            remedy += f". An upgrade to {newest} alone leaves {left} of these {len(faults)}" * (release != newest)
        yield Finding("faults", Result.FINDING, f"SGLang {release}. {_in_words(faults)}", f"{remedy}.", data=data)
