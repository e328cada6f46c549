"""The faults that a release was measured to have, from the data that `make matrix` writes."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator
from importlib import resources
from typing import Any

from sglang_guard.inspect import protections
from sglang_guard.inspect.findings import Finding, Result
from sglang_guard.inspect.status import State
from sglang_guard.inspect.worker import OLDEST, Worker

# Each depends on this worker's own flags, and has a check of its own.
_CHECKED_APART = ("advertised_limit", "auto_truncate", "shared_cache")
# Each needs a kind of model or cache, and the same protection as the slips that every worker has.
_OF_SOME_SHAPES = ("wrong_window", "wrong_state", "wrong_host_page")
# The protection that closes each fault. Any other is a slip in SGLang's own bookkeeping, which the ledger closes.
_NEEDS = {
    **dict.fromkeys(("over_long", "prefill_rejects", "decode_rejects", "parallel_samples", "second_turn"), "receipt"),
    **dict.fromkeys(("shorter_prefill", "longer_prefill", "equal_length", "lost_metadata", "other_adapter"), "receipt"),
    **dict.fromkeys(("lost_write", "lost_layer", "lost_rank"), "write_check"),
    "lost_restore": "write_check_restores",
    "lost_load": "write_check_loads",
    "late_write": "hold_pages",
    "skip_path": "skip",
}


@functools.cache
def _data() -> dict[str, Any]:
    return dict(json.loads(resources.files("sglang_guard.inspect").joinpath("coverage.json").read_bytes()))


def releases() -> list[str]:
    """Oldest first."""
    return list(next(iter(_data()["faults"].values()))["stock"])


def _lacking(worker: Worker, fault: str) -> list[str]:
    """The protections for lack of which this fault can strike the worker."""
    if fault in _CHECKED_APART + _OF_SOME_SHAPES or (fault == "other_adapter" and not worker.args.get("enable_lora")):
        return []
    needs = [_NEEDS.get(fault, "ownership")]
    needs += ["admission"] if needs == ["receipt"] and worker.hands_off else []
    if needs == ["write_check"] and worker.has("kv_digest"):  # it is in effect only where it sees every rank's bytes
        return []
    return [name for name in needs if worker.state(name) not in (State.ACTIVE, State.IDLE)]


def check(worker: Worker) -> Iterator[Finding]:
    """The release, and its faults that stay open on this worker."""
    release = ".".join(map(str, worker.release))
    if release not in releases():
        detail = f"SGLang {worker.version} has not been measured." if worker.version else "The release is not known."
        remedy = f"Run a release from {OLDEST} to {releases()[-1]}." if worker.version else "Give --release."
        yield Finding("release", Result.INCONCLUSIVE, detail, remedy)
        return
    if worker.version_doubt or worker.version != release:
        detail = f"Judged as {release}, but {worker.version_doubt or f'{worker.version} has not been measured'}."
        yield Finding("release", Result.INCONCLUSIVE, detail, f"If it serves as that does, give --release {release}.")
    faults, lacking = [], []
    outcomes: dict[str, list[str]] = {}
    for name, row in _data()["faults"].items():
        if (outcome := row["stock"].get(release)) in _data()["bad"] and (lacks := _lacking(worker, name)):
            title = row["title"].replace("`", "")
            faults.append({"fault": name, "title": title, "outcome": outcome, "needs": lacks[0]})
            outcomes.setdefault(outcome.capitalize(), []).append(name.replace("_", " "))
            lacking += lacks
    data = {"release": release, "faults": faults}
    listed = " ".join(f"{outcome}: {', '.join(names)}." for outcome, names in outcomes.items())
    if not faults:
        yield Finding("faults", Result.PASS, f"No known fault of SGLang {release} is open here.", data=data)
    elif all(worker.state(name) is State.UNCONFIRMED for name in lacking):
        yield Finding("faults", Result.INCONCLUSIVE, f"These may be open on SGLang {release}. {listed}", data=data)
    else:
        remedy = protections.remedies(lacking, worker)
        yield Finding("faults", Result.FINDING, f"Open on SGLang {release}. {listed}", remedy, data=data)
