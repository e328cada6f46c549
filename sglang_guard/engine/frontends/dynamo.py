"""Dynamo's worker. It embeds SGLang's tokenizer, so that part is guarded as usual. This adds what is Dynamo's own."""

from __future__ import annotations

import contextlib
import hmac
from collections.abc import AsyncGenerator, Iterator
from typing import Any

from sglang_guard.engine import compat
from sglang_guard.engine.compat.front_ends import DYNAMO
from sglang_guard.engine.hooks import calls, run
from sglang_guard.engine.hooks.calls import is_internal
from sglang_guard.engine.hooks.patching import Function, hook
from sglang_guard.events import NO_TRACE, Trace
from sglang_guard.policy.refusal import Refusal

_HANDLERS = f"{DYNAMO}.request_handlers.llm"
_TOKEN = "sglang_guard_token"
_END = object()
_GATEWAY_WORKER = "sglang_guard.engine.processes.dynamo_gateway"


@contextlib.contextmanager
def _serving(internal: bool, trace: Trace = NO_TRACE) -> Iterator[None]:
    before = is_internal.set(internal), calls.trace.set(trace)
    try:
        yield
    finally:
        is_internal.reset(before[0])
        calls.trace.reset(before[1])


def _trace_of(context: Any) -> Trace:
    """The gateway's ids, if Dynamo's frontend has passed them on. Otherwise, the id in the frontend's own log."""
    headers = {"x-request-id": context.id(), **(context.trace_headers() or {})}
    return calls.trace_of((name.encode(), value.encode()) for name, value in headers.items())


class DynamoWorker:
    def __init__(self) -> None:
        self._raise = compat.upstream(f"{_HANDLERS}.decode_handler", "_raise_if_sglang_error")

    @hook(f"{DYNAMO}._disagg:warmup_prefill_engine", f"{DYNAMO}.snapshot:warmup_engine")
    async def warm_up(self, original: Function, *args: object, **kwargs: object) -> object:
        """Let Dynamo's warm-ups skip the transfer."""
        with _serving(internal=True):
            return await original(*args, **kwargs)

    @hook("dynamo.health_check:HealthCheckPayload.to_dict")
    def health_check(self, original: Function, payload: object) -> dict[str, object]:
        """Sign Dynamo's health check with a secret of this launch."""
        return {**original(payload), _TOKEN: run.current().token}

    @hook(f"{_HANDLERS}.prefill_handler:PrefillWorkerHandler.generate")
    @hook(f"{_HANDLERS}.decode_handler:DecodeWorkerHandler.generate")
    async def generate(
        self,
        original: Function,
        handler: object,
        request: dict[str, Any],
        context: Any,
        *args: object,
        **kwargs: object,
    ) -> AsyncGenerator[object, None]:
        """Know a signed health check for the server's own request; give a refusal its status and its message."""
        signed = hmac.compare_digest(ascii(request.pop(_TOKEN, "")), ascii(run.current().token))
        trace = _trace_of(context)
        try:
            async with contextlib.aclosing(original(handler, request, context, *args, **kwargs)) as outputs:
                while True:
                    with _serving(signed, trace):  # for each step, since Dynamo runs each in a task of its own
                        output = await anext(outputs, _END)
                    if output is _END:
                        return
                    yield output
        except Refusal as refusal:  # Dynamo would answer any ValueError with 400 and no reason
            self._raise(refusal.as_finish())
            raise

    @hook(f"{DYNAMO}.gateway:subprocess.Popen.__init__")
    def start_process(self, original: Function, process: object, *given: object, **kwargs: object) -> None:
        """Start each gateway worker guarded. It would load no plugin."""
        if given and isinstance(command := given[0], list) and command[1:3] == ["-m", DYNAMO]:
            given = [*command[:2], _GATEWAY_WORKER, *command[3:]], *given[1:]
        original(process, *given, **kwargs)
