"""The one list of metrics. They appear on SGLang's /metrics, which merges the files of all processes."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

_BUCKETS = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0)


@dataclass(frozen=True)
class Metric:
    name: str
    text: str
    labels: tuple[str, ...] = ()

    def add(self, *labels: str, amount: int = 1) -> None:
        if (series := _series(self.name, labels)) is not None:
            series.inc(amount)

    def set(self, value: float, *labels: str) -> None:
        if (series := _series(self.name, labels)) is not None:
            series.set(value)

    def observe(self, seconds: float, *labels: str) -> None:
        if (series := _series(self.name, labels)) is not None:
            series.observe(seconds)


HANDOFFS = Metric("sglang_guard_handoffs_total", "Hand-offs that decode judged.", ("result",))
REJECTIONS = Metric("sglang_guard_rejections_total", "Requests refused.", ("reason",))
WOULD_REJECT = Metric(
    "sglang_guard_would_reject_total", "Requests that an observing check would have refused.", ("reason",)
)
RECOMPUTED = Metric("sglang_guard_recomputed_total", "Requests computed again in place of a refusal.", ("reason",))
DRILL_REFUSALS = Metric("sglang_guard_drill_refusals_total", "Requests of drills that were refused.", ("reason",))
DRILL_HANDOFFS = Metric("sglang_guard_drill_handoffs_total", "Hand-offs of drills that decode judged.", ("result",))
POOL = Metric("sglang_guard_pool_tokens", "KV pool of the tightest rank.")
CAPACITY = Metric("sglang_guard_capacity_tokens", "Longest request that the empty pool can admit.")
CONTEXT = Metric("sglang_guard_context_tokens", "Configured context length.")
INPUT_LIMIT = Metric("sglang_guard_input_limit_tokens", "Longest prompt accepted.")
ENFORCING = Metric("sglang_guard_enforcing", "1 if the check enforces, 0 if it observes.", ("check",))
UNTESTED = Metric("sglang_guard_untested_sglang", "1 if this SGLang version is not a tested release.")
ENABLED = Metric(
    "sglang_guard_enabled", "1 if the settings ask for hold_pages, scrub, kv_digest or tenants.", ("protection",)
)
PROTECTION = Metric(
    "sglang_guard_protection", "1 for the state that the protection is in, 0 for the others.", ("protection", "state")
)
HELD_PAGES = Metric("sglang_guard_held_pages", "Pages of ended requests that prefill may still write.", ("rank",))
HELD_LIMIT = Metric("sglang_guard_held_pages_limit", "Held pages at which an overdue prefill's hand-offs are refused.")
HOLDS = Metric(
    "sglang_guard_holds_total",
    "Holds that ended: confirmed, prefill_gone, lease_expired, timed_out (not protected) or released.",
    ("outcome",),
)
DIGESTS = Metric(
    "sglang_guard_kv_digests_total",
    "Hand-offs by their KV digest: verified, mismatch, one_side_off, unequal_layout or unsupported.",
    ("result",),
)
WRITE_CHECKS = Metric(
    "sglang_guard_write_checks_total",
    "Copies into KV memory (handoff, restore or load) by what the write check found: written or unwritten.",
    ("copy", "result"),
)
OWNERSHIP_STEPS = Metric("sglang_guard_ownership_steps_total", "Forward passes that the ownership ledger checked.")
OWNERSHIP_REPAIRS = Metric("sglang_guard_ownership_repairs_total", "Repairs of the prefix cache and the free lists.")
OWNERSHIP_UNHEALTHY = Metric("sglang_guard_ownership_unhealthy", "1 once a worker has needed too many repairs.")
TENANT_REQUESTS = Metric("sglang_guard_tenant_requests_total", "Requests, identified or anonymous.", ("identity",))
SINGLE_TENANT = Metric("sglang_guard_single_tenant", "1 while all recent requests were of one tenant.")
PUBLIC_PREFIXES = Metric("sglang_guard_public_prefixes", "Public prefixes in effect.")
PUBLIC_PREFIX_HITS = Metric("sglang_guard_public_prefix_hits_total", "Prompts that began with a public prefix.")
SETTINGS_REJECTED = Metric("sglang_guard_settings_rejected", "1 while changed files are not used, under --guard-watch.")
STEP_SECONDS = Metric(
    "sglang_guard_step_seconds",
    "Time in one step of the guard: receipt (sampled), write_check, kv_digest or scrub.",
    ("step",),
)
INFO = Metric(
    "sglang_guard_info",
    "1 for the versions and settings in force.",
    ("version", "sglang_version", "role", "mode", "pool", "receipts", "tenant_source"),
)

ALL = {metric.name: metric for metric in list(globals().values()) if isinstance(metric, Metric)}


@functools.cache
def _family(name: str) -> Any:
    # Not at the top: an import before SGLang sets the directory would keep this process off /metrics.
    from prometheus_client import Counter, Gauge, Histogram, values

    if values.ValueClass is values.MutexValue:  # a prefill with the Rust front end makes that import itself
        values.ValueClass = values.get_value_class()  # type: ignore[no-untyped-call]
    metric = ALL[name]
    if name.endswith("_total"):
        return Counter(name, metric.text, metric.labels, registry=None)
    if name.endswith("_seconds"):
        return Histogram(name, metric.text, metric.labels, registry=None, buckets=_BUCKETS)
    return Gauge(name, metric.text, metric.labels, registry=None, multiprocess_mode="max")


@functools.cache
def _series(name: str, labels: tuple[str, ...]) -> Any:
    if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:  # SGLang runs without --enable-metrics
        return None
    return _family(name).labels(*labels) if labels else _family(name)


def page() -> bytes:
    """The guard's metrics alone, of all processes, in Prometheus's text format."""
    from prometheus_client import generate_latest, multiprocess

    families = multiprocess.MultiProcessCollector(None).collect()  # type: ignore[no-untyped-call]
    ours = [family for family in families if family.name.startswith("sglang_guard_")]
    return generate_latest(SimpleNamespace(collect=lambda: ours))
