"""What the guard reports, and its two sinks: the log and Prometheus. No event holds customer content."""

from __future__ import annotations

import contextlib
import json
import logging
import time
from typing import NamedTuple

from sglang_guard import drill_rooms, metrics
from sglang_guard.policy.refusal import Cause, Refusal

logger = logging.getLogger("sglang_guard")

REASONS = tuple(dict.fromkeys(cause.label for cause in Cause))
_MAX_TEXT = 128


class Trace(NamedTuple):
    """What the gateway knows a request by. The log has those that are known."""

    x_request_id: str | None = None
    trace_id: str | None = None
    tenant: str | None = None  # a pseudonym


NO_TRACE = Trace()


def count(metric: metrics.Metric, *labels: str) -> None:
    try:
        metric.add(*labels)
    except (OSError, ValueError):  # its file is gone or the disk is full: no reason to stop a scheduler
        logger.exception("sglang-guard: cannot update %s", metric.name)


def show(metric: metrics.Metric, value: float, *labels: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        metric.set(value, *labels)


def time_step(step: str, began: float) -> None:
    """Record the time since `began`, a reading of time.perf_counter()."""
    with contextlib.suppress(OSError, ValueError):
        metrics.STEP_SECONDS.observe(time.perf_counter() - began, step)


def report(
    refusal: Refusal,
    enforced: bool,
    request_id: object,
    room: object = None,
    peer: object = None,
    trace: Trace = NO_TRACE,
    recomputed: bool = False,
    drill: bool = False,
) -> None:
    """Count and log a request that was refused or `recomputed`, or that would have been if its check `enforced`."""
    reason, drill = refusal.cause.label, drill or drill_rooms.is_drill(room)
    if not drill:
        count(metrics.RECOMPUTED if recomputed else metrics.REJECTIONS if enforced else metrics.WOULD_REJECT, reason)
    elif enforced:
        count(metrics.DRILL_REFUSALS, reason)
    line = {"reason": reason, "enforced": enforced, "request_id": request_id, "room": room, "peer": peer}
    line |= {"counts": refusal.counts} | {name: value for name, value in trace._asdict().items() if value is not None}
    for key, value in line.items():  # clients choose the id, room and peer, so each is cut short and escaped
        line[key] = value if value is None or isinstance(value, int) or key == "counts" else str(value)[:_MAX_TEXT]
    line |= {name: True for name, is_so in (("drill", drill), ("recomputed", recomputed)) if is_so}
    logger.warning("sglang_guard refusal %s", json.dumps(line))
