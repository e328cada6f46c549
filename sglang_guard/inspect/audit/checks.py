"""The checklist for one worker. Pure: facts in, findings out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from sglang_guard.inspect import fleet, protections
from sglang_guard.inspect.audit import coverage
from sglang_guard.inspect.findings import Finding, Result, as_leak
from sglang_guard.inspect.protections import ASK_IT
from sglang_guard.inspect.status import State
from sglang_guard.inspect.worker import Worker

Row = tuple[Result, str] | tuple[Result, str, str]  # with the remedy, if there is one
CHECKSUM = "disaggregation_enable_kv_checksum"
_NO_HANDOFF = Result.NOT_RUN, "There is no hand-off on an ordinary server."
_NO_ARGUMENTS = Result.INCONCLUSIVE, "The server's arguments are missing or cut short.", ASK_IT


def _unless_guarded(worker: Worker, detail: str, remedy: str = "") -> Row:
    """A missing safeguard of SGLang's is only a note where the guard does its work. Elsewhere, add the guard."""
    if worker.has("receipt"):
        return Result.NOTE, detail, remedy
    result = Result.INCONCLUSIVE if worker.guard_doubt else Result.FINDING
    return result, detail, f"{protections.remedy('receipt', worker)} {remedy}".strip()


def _closed_by(name: str, worker: Worker, sound: str, risk: str) -> Row:
    if worker.has(name):
        return Result.PASS, sound
    if worker.state(name) is State.UNCONFIRMED:
        return Result.INCONCLUSIVE, f"It is not known whether {name} is in effect.", ASK_IT
    return Result.FINDING, risk, protections.remedy(name, worker)


def _pool(worker: Worker) -> Row:
    if (sizes := worker.sizes) is None:
        return Result.INCONCLUSIVE, f"Not measured: {worker.sizes_doubt}.", ASK_IT
    admits = f", {'its window pool ' * worker.window_binds}admits {sizes.capacity:,}" * (sizes.capacity != sizes.pool)
    facts = f"Pool {sizes.pool:,} tokens{admits}; context {sizes.context:,}; longest prompt {sizes.input_limit:,}."
    if not sizes.short:
        return Result.PASS, facts
    lengths, remedy = f"{sizes.input_limit + 1:,} to {sizes.context:,} tokens", protections.larger_pool(worker)
    if worker.guard is None or not worker.has("admission"):
        return Result.FINDING, f"{facts} At risk: prompts of {lengths}.", remedy
    refused = f"{facts} The guard refuses prompts of {lengths}"
    if worker.has("pool") and worker.guard.settings.pool == "clamp":
        return Result.PASS, f"{refused}, and advertises the real limit."
    return Result.FINDING, f"{refused}, but the worker advertises the whole context.", remedy


def _truncation(worker: Worker) -> Row:
    if "allow_auto_truncate" not in worker.args:
        return (Result.NOTE, "This release always cuts a long prompt.") if worker.too_old else _NO_ARGUMENTS
    if not worker.args["allow_auto_truncate"]:
        return Result.PASS, "Off."
    remedy = "Remove --allow-auto-truncate."
    if not worker.hands_off:
        return Result.NOTE, "On: a long prompt is cut without an error.", remedy
    return _unless_guarded(worker, "On: each leg cuts to its own limit, and only a receipt shows a difference.", remedy)


def _layout(worker: Worker) -> str:
    sizes = (f"{name} {worker.number(f'{name}_size')}" for name in ("tp", "pp", "page"))
    return f"{', '.join(sizes)}, dp {worker.ranks}, KV type {worker.args.get('kv_cache_dtype')}"


def _checksum(worker: Worker, group: Sequence[Worker]) -> Row:
    """Both SGLang's checksum and the guard's digest can compare only legs with one layout."""
    if not worker.hands_off:
        return _NO_HANDOFF
    if worker.has("kv_digest"):
        return Result.PASS, "The guard's digest of the KV bytes is active."
    unequal = fleet.differences([each for each in group if each.hands_off], _layout)
    if worker.args.get(CHECKSUM) and unequal:
        effect = "skips" if worker.release >= (0, 5, 23) else "aborts"
        detail = f"SGLang's checksum is on, but {effect} every hand-off between unequal layouts: {unequal}."
        return _unless_guarded(worker, detail, "Remove --disaggregation-enable-kv-checksum.")
    if worker.args.get(CHECKSUM) and fleet.is_one_leg(group):
        return Result.INCONCLUSIVE, "SGLang's checksum is on, and needs one layout on both legs.", "Give both legs."
    if worker.args.get(CHECKSUM):
        return Result.PASS, "SGLang's KV checksum is on, and the legs have one layout."
    seen = "The write check finds lost writes, but nothing" if worker.has("write_check") else "Nothing"
    digest = "" if unequal or fleet.is_one_leg(group) else "To find those, set --guard-kv-digest on both legs."
    return _unless_guarded(worker, f"{seen} finds bytes that were changed on their way.", digest)


def _canary(worker: Worker) -> Row:
    if not worker.hands_off:
        return _NO_HANDOFF
    if (mode := worker.args.get("kv_canary")) is None:
        return (Result.NOT_RUN, "This release has no canary.") if worker.too_old else _NO_ARGUMENTS
    return _unless_guarded(worker, "Off.") if mode == "none" else (Result.PASS, f"--kv-canary {mode}.")


def _deferred_release(worker: Worker) -> Row:
    if worker.role in ("prefill", "ordinary"):
        return Result.NOT_RUN, "Only decode's pages are written from outside."
    risk = "SGLang frees an aborted request's pages by a time-out at the latest, so a late write can reach another's."
    return _closed_by("hold_pages", worker, "The guard holds pages while prefill may write them.", risk)


def _storage(worker: Worker) -> Row:
    args = worker.args
    if not args.keys() >= {"hicache_storage_backend", "enable_lmcache", "enable_flexkv"}:
        return _NO_ARGUMENTS
    backend = args.get("radix_cache_backend")
    loses = "keys its entries by tokens alone, so tenants share them whatever their cache_salt."
    if args["enable_flexkv"] or backend == "flexkv":
        return Result.FINDING, f"FlexKV {loses}", "Turn FlexKV off where tenants share it."
    salted = []
    for tier, on, since in (
        ("HiCache storage", args["hicache_storage_backend"], (0, 5, 20)),
        ("LMCache", args["enable_lmcache"], (0, 5, 21)),
        ("The external linker", args.get("enable_unified_cache_external_linker"), (0, 5, 20)),
    ):
        if on and not worker.release:
            return Result.INCONCLUSIVE, f"{tier} is on, and keeps the salt only on some releases.", "Give --release."
        if on and worker.release < since:
            remedy = f"Upgrade to {'.'.join(map(str, since))} or later and empty the store, or turn it off."
            return Result.FINDING, f"{tier} {loses}", remedy
        salted += [f"{tier} keeps the salt."] * bool(on)
    if backend:
        return Result.INCONCLUSIVE, f"It is not known whether the cache back end {backend} keeps the salt."
    return Result.PASS, " ".join(salted) or "No storage tier."


def _prefix_cache(worker: Worker) -> Row:
    if worker.args.get("disable_radix_cache"):
        return Result.PASS, "Off."
    several = worker.guard and worker.guard.tenants_seen == "several"
    seen = "It has seen several of late." if several else "Only traffic shows whether any is."
    risk = "Shared, unless clients send a cache_salt and the router passes it on. Hits tell what others have sent."
    return _closed_by("tenants", worker, f"The guard gives a namespace to each tenant that is named. {seen}", risk)


def of_worker(worker: Worker, group: Sequence[Worker]) -> list[Finding]:
    """`group` has the workers that serve the same model."""
    pool = Finding("pool", *_pool(worker))
    if worker.sizes and worker.sizes.short:
        lengths = {"from": worker.sizes.input_limit + 1, "to": worker.sizes.context}
        pool = replace(pool, data={"too_long_tokens": lengths})
    if worker.refusal:  # it never served, so only the cause is of interest
        refusal = Finding("guard", Result.FINDING, f"It stopped the start-up: {worker.refusal}")
        return [replace(row, target=worker.name) for row in (refusal, *([pool] if worker.sizes else []))]
    cache = protections.one_tenant("prefix cache", [worker]) or [Finding("prefix cache", *_prefix_cache(worker))]
    rows = [
        protections.check("guard", worker),
        as_leak(pool, worker.hands_off and not worker.has("admission")),
        *map(as_leak, coverage.check(worker)),
        as_leak(Finding("truncation", *_truncation(worker))),
        Finding("checksum", *_checksum(worker, group)),  # these two are a second line of defence
        Finding("canary", *_canary(worker)),
        as_leak(Finding("deferred release", *_deferred_release(worker))),
        as_leak(Finding("storage", *_storage(worker))),
        *map(as_leak, cache),
    ]
    if worker.hands_off and worker.args.get("disaggregation_transfer_backend") == "fake":
        detail = "The fake back end transfers nothing: decode answers from earlier requests' pages."
        rows.append(Finding("transfer", Result.FINDING, detail, "Use it only for benchmarks.", leak=True))
    return [replace(row, target=worker.name) for row in rows]
