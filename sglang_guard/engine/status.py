"""What a worker says of itself in /guard/status, its log and its gauges. All three come from its processes' reports."""

from __future__ import annotations

import json
import threading
import time
from dataclasses import asdict

from sglang_guard import __version__, events, metrics
from sglang_guard.config import CHECKS, Settings
from sglang_guard.engine import compat
from sglang_guard.engine.hooks import run
from sglang_guard.engine.hooks.patching import on_error
from sglang_guard.engine.tenants.public_prefixes import lengths_in_effect
from sglang_guard.events import logger
from sglang_guard.policy.capacity import Role
from sglang_guard.policy.handoff import RESULTS
from sglang_guard.policy.identity import TENANT_HEADER
from sglang_guard.policy.protections import KnownPrefill, Protection, State, active, by_mode, unavailable, weakest
from sglang_guard.policy.receipt import Bytes
from sglang_guard.policy.releases import FORMAT, TESTED
from sglang_guard.policy.revision import Revision

_REFRESH_S = 2.0
_ONE_TENANT = (
    "All recent requests were of one tenant. If your gateway sends one key for all, nobody can be told apart: "
    "have it set {} for each customer."
)
PAST_BOUND = "This worker has had to repair its KV cache too often. Restart it."
_publishing = threading.Event()


def describe() -> dict[str, object]:
    """Versions, settings, limits, the protections in effect and the hooks of each process."""
    settings, limits, schedulers = in_force(), run.limits(), run.reports("scheduler")
    return {
        "version": __version__,
        "format": FORMAT,
        "sglang_version": compat.version(),
        "sglang_tested": compat.version() in TESTED,
        "role": limits.role.value,
        "front_end": run.current().front_end.name,
        "port": run.current().port,
        "has_api_key": bool(run.current().peer_key),
        "settings": settings.model_dump(mode="json"),
        "enforcing": {check: settings.enforces(check) for check in CHECKS},
        "settings_revision": _revision().number,
        "settings_problem": next((report.problem for report in run.reports("launcher")), "") or None,
        "protections": _as_json(protections()),
        "prefills": [asdict(prefill) for prefill in _prefills()],
        "kv_layout": schedulers[0].kv_layout,
        "weights": run.local_schedulers()[0].weights,
        "ownership": {"repairs": sum(each.repairs for each in schedulers), "past_bound": is_past_bound()},
        "pool_tokens": limits.pool,
        "capacity_tokens": limits.capacity,
        "context_tokens": limits.context,
        "input_limit_tokens": limits.input_limit,
        "pool_short": limits.short,
        "tenants_seen": _tenants_seen(),
        "tenant_fingerprints": sorted({report.tenant_fingerprint for report in run.live_tokenizers()} - {""}),
        "public_prefix_tokens": _public_lengths(),
        "processes": [
            {"kind": report.kind, "pid": report.pid, "remote": report.node > 0, "hooks": report.hooks}
            for report in [*run.live_tokenizers(), *schedulers]
        ],
    }


def in_force() -> Settings:
    """The settings that every process has taken."""
    return _revision().applied_to(run.current().settings)


def _revision() -> Revision:
    reports = [*run.live_tokenizers(), *run.local_schedulers()] if run.current().settings.watch else []
    return min((report.revision for report in reports), key=lambda revision: revision.number, default=Revision())


def is_confirmed() -> bool:
    """Whether every process that takes requests in has confirmed its hooks."""
    return len(run.live_tokenizers()) >= run.current().tokenizers


def is_past_bound() -> bool:
    """Whether a scheduler has needed so many repairs that the worker must be restarted."""
    return any(report.is_past_bound for report in run.reports("scheduler"))


def protections() -> dict[str, Protection]:
    settings = in_force()
    advertiser = "--guard-pool warn" if settings.pool == "warn" else "this front end"
    overstates = run.limits().short and (settings.pool == "warn" or not run.current().front_end.has_our_routes)
    leniency = f"The pool is short, and {advertiser} advertises the whole context." if overstates else ""
    found = {"pool": by_mode(settings, "pool", "The pool holds every prompt that this worker advertises.", leniency)}
    reports = run.reports("scheduler")
    found |= weakest({name: each.under(settings) for name, each in report.protections.items()} for report in reports)
    if run.limits().role is Role.DECODE and settings.receipts == "optional" and found["receipt"].state is State.ACTIVE:
        found["receipt"] = Protection(
            State.OBSERVING, "--guard-receipts optional serves a hand-off that has no receipt."
        )
    for name in () if is_confirmed() else ("admission", "tenants"):
        if found[name].state is not State.OFF:
            found[name] = unavailable("A process that takes requests in has not confirmed its hooks.")
    if found["tenants"].state is State.ACTIVE and _tenants_seen() == "one":
        found["tenants"] = active(f"{found['tenants'].reason} {_ONE_TENANT.format(_what_names_tenants())}")
    unequal = [prefill for prefill in _prefills() if not prefill.bytes_comparable]
    if unequal and found["kv_digest"].state in (State.ACTIVE, State.OBSERVING):
        found["kv_digest"] = unavailable(f"The bytes of {unequal[0].address} are not compared. {unequal[0].reason}")
    if found["public_prefixes"].state is State.ACTIVE:  # only the tokenizer knows the prefixes' lengths
        if lengths := _public_lengths():
            found["public_prefixes"] = active(f"Tenants share prefixes of these numbers of tokens: {lengths}.")
        else:
            found["public_prefixes"] = unavailable("No prefix is known to fill a page and leave room for a prompt.")
    return found


def _tenants_seen() -> str | None:
    if run.current().settings.tenant_source == "none":
        return None
    seen = {name for report in run.live_tokenizers() for name in report.tenants_seen}
    return ("none", "one", "several")[min(len(seen), 2)]


def _what_names_tenants() -> str:
    source = run.current().settings.tenant_source
    if source == "cache-salt" or run.current().front_end.identity != "headers":
        return "a cache_salt"
    if source == "authorization":
        return f"the header {TENANT_HEADER}, with --guard-tenant-source auto,"
    return f"the header {TENANT_HEADER if source == 'auto' else source.removeprefix('header:')}"


def _prefills() -> list[KnownPrefill]:
    reported = (prefill for report in run.reports("scheduler") for prefill in report.prefills)
    # Where ranks disagree about a prefill, the worse answer comes last and so stands.
    return list({each.address: each for each in sorted(reported, key=lambda each: not each.bytes_comparable)}.values())


def _public_lengths() -> list[int]:
    if not run.current().settings.public_prefix:
        return []
    declared = next((report.prefix_tokens for report in run.reports("tokenizer")), [])
    return sorted(filter(None, lengths_in_effect(declared)), reverse=True)


def _as_json(found: dict[str, Protection]) -> dict[str, dict[str, str]]:
    return {name: {"state": each.state.value, "reason": each.reason} for name, each in found.items()}


def start_publishing() -> None:
    """Set the gauges. Once every process has its hooks, say so, and from then on show each change of a state."""

    def follow(shown: object) -> None:
        while not shown and not is_confirmed():
            time.sleep(0.1)
        shown, revision = shown or _announce(), first_revision
        while True:
            time.sleep(_REFRESH_S)
            shown = _show_protections(shown)
            if run.current().settings.watch:
                revision = _show_revision(revision) or revision

    _show_constants()
    first_revision = Revision.of(0, run.current().settings)
    _show_settings(run.current().settings, 1)
    _publishing.set()
    first = _announce() if is_confirmed() else None
    threading.Thread(target=follow, args=(first,), name="sglang-guard-status", daemon=True).start()


def is_publishing() -> bool:
    """Whether the schedulers' reports and the pool have been accepted."""
    return _publishing.is_set()


def _announce() -> object:
    settings, limits = run.current().settings, run.limits()
    logger.info(
        "sglang-guard %s is active: mode=%s role=%s schedulers=%d pool=%d context=%d input_limit=%d settings=%s",
        *(__version__, settings.mode, limits.role.value, len(run.reports("scheduler"))),
        *(limits.pool, limits.context, limits.input_limit, json.dumps(settings.model_dump(mode="json"))),
    )
    return _show_protections(None)


@on_error("show the state of the protections", None)
def _show_protections(shown: object) -> dict[str, Protection]:
    found = protections()
    events.show(metrics.SINGLE_TENANT, _tenants_seen() == "one")
    if found != shown:
        logger.info("sglang-guard protections: %s", json.dumps(_as_json(found)))
        for name, protection in found.items():
            for state in State:
                events.show(metrics.PROTECTION, protection.state is state, name, state.value)
    return found


@on_error("show the settings in force", None)
def _show_revision(shown: Revision) -> Revision:
    if (revision := _revision()).number <= shown.number:
        return shown
    run.adopt(revision)  # for what this process serves itself
    logger.info(
        "sglang-guard: revision %d of the settings is in force: %s", revision.number, json.dumps(revision.values)
    )
    _show_settings(shown.applied_to(run.current().settings), 0)
    _show_settings(revision.applied_to(run.current().settings), 1)
    return revision


def _show_settings(settings: Settings, in_force: int) -> None:
    labels = run.limits().role.value, settings.mode, settings.pool, settings.receipts, settings.tenant_source
    metrics.INFO.set(in_force, __version__, compat.version(), *labels)
    for check in CHECKS if in_force else ():
        metrics.ENFORCING.set(settings.enforces(check), check)


def _show_constants() -> None:
    settings, limits = run.current().settings, run.limits()
    metrics.POOL.set(limits.pool)
    metrics.CAPACITY.set(limits.capacity)
    metrics.CONTEXT.set(limits.context)
    metrics.INPUT_LIMIT.set(limits.input_limit)
    metrics.UNTESTED.set(compat.version() not in TESTED)
    for protection in ("hold_pages", "scrub", "kv_digest"):
        metrics.ENABLED.set(getattr(settings, protection), protection)
    metrics.ENABLED.set(settings.tenant_source != "none", "tenants")
    # Counters start at zero, or increase() would miss the first event of each kind.
    for reason in events.REASONS:
        metrics.REJECTIONS.add(reason, amount=0)
        metrics.WOULD_REJECT.add(reason, amount=0)
        metrics.DRILL_REFUSALS.add(reason, amount=0)
    for reason in ("ownership", "write_check"):
        metrics.RECOMPUTED.add(reason, amount=0)
    if limits.role is Role.DECODE:
        for label in RESULTS:
            metrics.HANDOFFS.add(label, amount=0)
        for result in set(Bytes) - {Bytes.NOT_ASKED}:
            metrics.DIGESTS.add(result.value, amount=0)
