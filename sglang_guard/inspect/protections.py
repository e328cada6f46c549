"""Whether a worker has every protection that it needs in effect, and what puts each one into effect there."""

from __future__ import annotations

from collections.abc import Sequence

from sglang_guard.inspect.findings import Finding, Result
from sglang_guard.inspect.status import SALT, TENANT_HEADER, State
from sglang_guard.inspect.worker import OLDEST, OPTIONAL, Worker

ASK_IT = "Audit the worker's URL, or its whole start-up log."
_UNAVAILABLE = {
    "weights": "Give all one --guard-weights-name, or drop the cache that the worker names.",
    "hold_pages": "Run both legs on Mooncake or NIXL, with one version of the guard, held pages and one --api-key.",
    "kv_digest": "Give both legs the digest and one KV layout, or set --guard-kv-digest off on both.",
}


def is_gap(name: str, state: State) -> bool:
    return state in (State.OBSERVING, State.UNAVAILABLE) or (state is State.OFF and name not in OPTIONAL)


def check(title: str, worker: Worker, may_be_off: bool = False) -> Finding:
    """A finding if a protection only observes or is unavailable, or if a default one is off."""
    if worker.guard_doubt:
        return Finding(title, Result.INCONCLUSIVE, str(worker.guard_doubt), worker.guard_doubt.remedy or ASK_IT)
    if worker.guard is None:
        detail = f"Not active: it needs SGLang {OLDEST} or later." if worker.too_old else "Not active."
        return Finding(title, Result.FINDING, detail, remedy("", worker), leak=True)
    if worker.guard.ownership.get("past_bound"):
        detail = "The ownership ledger has had to repair this worker too often."
        return Finding(title, Result.FINDING, detail, "Keep its log, and restart it.")
    states = {name: state for name, state in worker.states().items() if not (may_be_off and state is State.OFF)}
    runs = f"Version {worker.guard.version} runs"
    if gaps := [name for name, state in states.items() if is_gap(name, state)]:
        # The protection of the pool only decides which limit is advertised.
        detail, leak = f"{runs}, but {_describe(worker, gaps)}", gaps != ["pool"]
        return Finding(title, Result.FINDING, detail, remedies(gaps, worker), leak=leak)
    if doubts := [name for name, state in states.items() if state is State.UNCONFIRMED]:
        return Finding(title, Result.INCONCLUSIVE, f"{runs}, but {_describe(worker, doubts)}", "Give both legs' URLs.")
    return Finding(title, Result.PASS, f"{runs}. Active: {', '.join(filter(worker.has, states))}.")


def _describe(worker: Worker, names: Sequence[str]) -> str:
    assert worker.guard is not None
    alike: dict[str, list[str]] = {}
    for name in names:
        reported = worker.guard.protections.get(name)
        reason = reported.reason if reported else "This version of the guard does not have that."
        alike.setdefault(f"{worker.state(name).value}. {reason}".strip(), []).append(name)
    return " ".join(f"{', '.join(group)} {'are' if group[1:] else 'is'} {text}" for text, group in alike.items())


def remedies(names: Sequence[str], worker: Worker) -> str:
    return " ".join(dict.fromkeys(remedy(name, worker) for name in names))


def remedy(name: str, worker: Worker) -> str:
    """What puts a protection into effect on this worker's release and front end."""
    if (guard := worker.guard) is None:
        start = "with python -m sglang_guard.launch, or with SGLANG_GUARD_ENABLE=1."
        return f"Upgrade SGLang, then start the worker {start}" if worker.too_old else f"Start the worker {start}"
    state, settings = worker.state(name), guard.settings
    if name not in guard.protections:
        return "Upgrade the guard."
    if name == "tenants" and worker.front_end == "grpc":
        return "No identity reaches a gRPC worker, so set --disable-radix-cache."
    if name == "tenants" and state is State.OFF:
        return "Set --guard-tenant-source auto, and drop any storage tier that ignores cache_salt."
    if state is State.OFF:
        return f"Set --guard-{'write-check' if name.startswith('write_check') else name.replace('_', '-')} on."
    if state is not State.OBSERVING:
        return _UNAVAILABLE.get(name, f"Remove the cause that the worker gives for {name}.")
    if name == "pool" and worker.sizes and worker.sizes.short:
        return f"{larger_pool(worker)} Enforce the check pool."
    if name == "receipt" and settings.receipts == "optional":
        return "Guard every prefill, then set --guard-receipts require and enforce the check receipt."
    if name == "skip" and settings.allow_fake_transfer:
        return "Drop --guard-allow-fake-transfer, and enforce the check skip."
    return "Set --guard-mode enforce, and let no check observe in --guard-checks."


def larger_pool(worker: Worker) -> str:
    assert worker.sizes is not None
    larger = f"--max-total-tokens {worker.sizes.pool_needed} or more (raise --mem-fraction-static if memory limits it)"
    fixes = ["a higher --swa-full-tokens-ratio" if worker.window_binds else larger]
    if worker.sizes.capacity > 0:
        fixes.append(f"--context-length {worker.sizes.capacity} or less on every worker")
    # The other front ends advertise the whole context whatever this setting is.
    if worker.guard and worker.front_end == "http" and worker.guard.settings.pool != "clamp":
        fixes.append("--guard-pool clamp")
    return f"Set {', or '.join(fixes)}."


def one_tenant(title: str, workers: Sequence[Worker]) -> list[Finding]:
    """A note if any of these workers has seen only one tenant. That is no fault where there is only one."""
    single = {worker.name: worker.guard for worker in workers if worker.guard and worker.guard.tenants_seen == "one"}
    if not single:
        return []
    who = f"{', '.join(single)} {'have' if len(single) > 1 else 'has'}" if workers[1:] else "This worker has"
    detail = f"{who} seen only one tenant of late. Behind a gateway with one key for all, nobody can be told apart."
    carrier = next(iter(single.values())).tenant_carrier
    special = {SALT: "a cache_salt", "authorization": f"the header {TENANT_HEADER}, with --guard-tenant-source auto,"}
    advice = f"If you serve several tenants, have the gateway set {special.get(carrier, f'the header {carrier}')}"
    return [Finding(title, Result.NOTE, detail, f"{advice} for each.", data={"one_tenant": True})]
