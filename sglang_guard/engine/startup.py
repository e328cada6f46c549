"""The launching process: start guarded schedulers, and be ready only with their proof and a sound pool."""

from __future__ import annotations

import functools
import json
from dataclasses import replace
from typing import Any

from sglang_guard import __version__, events, metrics
from sglang_guard.config import CHECKS
from sglang_guard.engine import compat, run
from sglang_guard.engine.patching import Function, Patch, StartupRefused
from sglang_guard.events import logger
from sglang_guard.policy.capacity import Limits, explain_shortfall
from sglang_guard.policy.receipt import Verdict
from sglang_guard.policy.releases import TESTED

WORKER_APP = "sglang_guard.engine.worker:app"


def patch(entry: Function) -> Patch:
    """`entry(original, ...)` becomes the first function of each scheduler process."""

    def wrap(original: Function) -> Function:
        def launch(cls: Any, server_args: Any, port_args: Any, target: Function, *args: Any, **kwargs: Any) -> Any:
            _prepare(server_args)
            launched = original(cls, server_args, port_args, functools.partial(entry, target), *args, **kwargs)
            wait = launched[0].wait_for_ready

            def wait_for_ready() -> None:
                wait()
                accept()

            launched[0].wait_for_ready = wait_for_ready
            return launched

        return launch

    return Patch(
        f"{compat.ENGINE}:Engine._launch_scheduler_processes",
        wrap,
        "Start each scheduler guarded; check their reports and the pool",
        ("cls", "server_args", "port_args", "run_scheduler_process_func"),
        called_in=compat.ENGINE,
    )


def _prepare(server_args: Any) -> None:
    if compat.version() not in TESTED:
        logger.warning(
            "sglang-guard: SGLang %s is not a tested release (%s). Its structure matches, so the guard runs.",
            compat.version(),
            ", ".join(TESTED),
        )
    run.open_folder(server_args.tokenizer_worker_num)
    variable = compat.worker_app_variable()
    if variable is not None and variable.get() != WORKER_APP:
        run.start(replace(run.current(), worker_app=variable.get()))
        variable.set(WORKER_APP)


def accept() -> None:
    """Raise unless every scheduler has confirmed its hooks and the pool passes."""
    schedulers = run.reports("scheduler")
    for report in schedulers:
        if report.problem:
            raise SystemExit(report.problem)
    if not schedulers or not all(report.hooks for report in schedulers):
        raise StartupRefused("a scheduler became ready without confirming its hooks.")
    limits, settings = run.limits(), run.current().settings
    if limits.short:
        shortfall = explain_shortfall(limits)
        if settings.enforces("pool") and limits.input_limit < 1:
            raise StartupRefused(shortfall)
        if settings.enforces("pool") and settings.pool == "fail":
            raise StartupRefused(
                f"{shortfall}\n        or  --guard-pool clamp, to serve prompts of up to {limits.input_limit} tokens"
            )
        logger.warning("sglang-guard: %s", shortfall)
    _publish_metrics(limits)
    logger.info(
        "sglang-guard %s is active: mode=%s role=%s schedulers=%d pool=%d context=%d input_limit=%d settings=%s",
        *(__version__, settings.mode, limits.role, len(schedulers)),
        *(limits.pool, limits.context, limits.input_limit, json.dumps(settings.model_dump(mode="json"))),
    )


def _publish_metrics(limits: Limits) -> None:
    settings = run.current().settings
    metrics.POOL.set(limits.pool)
    metrics.CAPACITY.set(limits.capacity)
    metrics.CONTEXT.set(limits.context)
    metrics.INPUT_LIMIT.set(limits.input_limit)
    metrics.UNTESTED.set(compat.version() not in TESTED)
    metrics.INFO.set(1, __version__, compat.version(), limits.role, settings.mode, settings.pool, settings.receipts)
    for check in CHECKS:
        metrics.ENFORCING.set(settings.enforces(check), check)
    for protection in ("hold_pages", "scrub", "kv_digest"):
        metrics.ENABLED.set(getattr(settings, protection), protection)
    metrics.ENABLED.set(settings.tenant_source != "none", "tenants")
    # Counters start at zero, or increase() would miss the first event of each kind.
    for reason in events.REASONS:
        metrics.REJECTIONS.add(reason, amount=0)
        metrics.WOULD_REJECT.add(reason, amount=0)
    if limits.role == "decode":
        for verdict in Verdict:
            metrics.HANDOFFS.add(verdict.label, amount=0)
