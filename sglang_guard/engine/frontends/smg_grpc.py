"""smg's gRPC mode. The router tokenizes, and smg's servicer launches the schedulers and takes the tokenizer's place."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator
from typing import Any

from sglang_guard.config import Settings
from sglang_guard.engine import compat
from sglang_guard.engine.compat.front_ends import GRPC, GRPC_SERVER, grpc_reports_refusals
from sglang_guard.engine.frontends import drill_requests, relayed
from sglang_guard.engine.frontends.intake import Intake, Output
from sglang_guard.engine.frontends.warmups import HEADER, is_signed
from sglang_guard.engine.hooks import calls, patching, run
from sglang_guard.engine.hooks.calls import is_internal, refuse
from sglang_guard.engine.hooks.patching import Function, StartupRefused, hook
from sglang_guard.engine.tenants import callers
from sglang_guard.engine.tenants.tokenizer import Tenants
from sglang_guard.policy.refusal import Refusal

_MANAGER = f"{GRPC}.request_manager:GrpcRequestManager"


class GrpcStart:
    def __init__(self) -> None:
        self._report = run.Report(kind="tokenizer")

    @hook(f"{_MANAGER}.__init__")
    def init_manager(self, original: Function, manager: Any, *args: object, **kwargs: object) -> None:
        """Put the servicer's protections into effect."""
        original(manager, *args, **kwargs)
        self._requests = GrpcRequests(run.current().settings, manager, self._report)
        self._report.truncates = manager.server_args.allow_auto_truncate
        self._report.hooks = patching.confirm(patching.attach(self, self._requests))

    @hook(f"{GRPC}.servicer:SGLangSchedulerServicer.__init__")
    def init_servicer(self, original: Function, servicer: object, *args: object, **kwargs: object) -> None:
        """With --guard-drills on, take a drill's requests in."""
        original(servicer, *args, **kwargs)
        drill_requests.listen(functools.partial(_generate, servicer), self._requests.loop)

    @hook(f"{GRPC}.health_servicer:SGLangHealthServicer.set_serving", called_in=GRPC_SERVER)
    def set_serving(self, original: Function, health: object) -> None:
        """Report them once the warm-up is over."""
        relayed.listen(self._requests.intake.send, self._report, self._requests.loop.call_soon_threadsafe)
        run.publish(self._report)
        original(health)

    @hook("smg_grpc_proto:sglang_scheduler_pb2_grpc.SglangSchedulerStub.__init__")
    def init_stub(self, original: Function, stub: Any, channel: object) -> None:
        """Sign the warm-up, which is this process's only call to a worker, with a secret of this launch."""
        original(stub, channel)
        generate = stub.Generate

        def warm_up(request: Any, **kwargs: object) -> object:
            # Servicer 0.12 leaves this at 0, which admission refuses.
            request.sampling_params.repetition_penalty = 1.0
            return generate(request, metadata=[(HEADER, run.current().token)], **kwargs)

        stub.Generate = warm_up

    @hook(f"{GRPC_SERVER}:serve_rust", optional=True)
    def serve_rust(self, original: Function, *args: object, **kwargs: object) -> None:
        """Refuse the servicer's Rust implementation."""
        raise StartupRefused("cannot guard smg's Rust servicer, whose schedulers load no hooks. Use its Python one.")


class GrpcRequests:
    def __init__(self, settings: Settings, manager: Any, report: run.Report) -> None:
        self._tenants = Tenants(settings, manager, None, report)
        self.loop = asyncio.get_running_loop()
        self.intake = Intake(settings, manager.server_args, manager.send_to_scheduler.send_pyobj)
        self._settings, self._reports_refusals = settings, grpc_reports_refusals()

    @hook(f"{GRPC}.servicer:SGLangSchedulerServicer.HealthCheck")
    async def health_check(self, original: Function, *args: object, **kwargs: object) -> object:
        """Let the health check, which builds its own request, skip the transfer."""
        is_internal.set(True)  # each call has a task, and so a context, of its own
        return await original(*args, **kwargs)

    @hook(f"{_MANAGER}.generate_request", called_in=f"{GRPC}.servicer")
    async def generate_request(
        self, original: Function, manager: object, obj: Any, request_id: str | None = None, grpc_context: Any = None
    ) -> AsyncGenerator[Output, None]:
        """Refuse a request that is unpaired, skips the transfer or is too long; end its other leg if it ends early."""
        if grpc_context is not None:
            given = grpc_context.invocation_metadata() or ()
            headers = [(name.encode(), value.encode()) for name, value in given if isinstance(value, str)]
            is_internal.set(is_signed(headers))
            callers.current.set(caller := self._tenants.callers.of(headers))  # smg names nobody, but others may
            calls.trace.set(calls.trace_of(headers)._replace(tenant=caller.pseudonym))
        calls.attach_trace(obj)

        async def checked() -> AsyncGenerator[Output, None]:
            if refusal := self.intake.pair(obj, self.intake.arriving.pop(id(obj)), obj.sampling_params.n):
                refuse(self._settings, obj, refusal)
            if refusal := self.intake.measure(len(obj.input_ids)):
                refuse(self._settings, obj, refusal)
            self._tenants.stamp(self._tenants.identify(obj), obj)
            async with contextlib.aclosing(original(manager, obj, request_id, grpc_context)) as outputs:
                async for output in outputs:
                    yield output

        try:
            async with contextlib.aclosing(self.intake.follow(obj, checked())) as outputs:
                async for output in outputs:
                    yield output if self._reports_refusals else _with_error(output)
        except Refusal as refusal:  # the servicer would take any ValueError for the client's fault
            yield {"error": str(refusal), "finished": True, "meta_info": {"finish_reason": refusal.as_finish()}}


def _generate(servicer: Any, request: drill_requests.Request) -> AsyncGenerator[Output, None]:
    """smg's message has no salt, and too few bits for a drill's room, so those are set once it has been converted."""
    sampling = {**request.sampling_params.model_dump(), "n": 1, "top_p": 1, "top_k": 1, "repetition_penalty": 1}
    message = compat.upstream("smg_grpc_proto", "sglang_scheduler_pb2").GenerateRequest
    obj = servicer._convert_generate_request(
        message(tokenized={"input_ids": request.input_ids}, sampling_params=sampling)
    )
    for name, value in request.model_dump(exclude={"input_ids", "sampling_params"}).items():
        setattr(obj, name, value)
    outputs: AsyncGenerator[Output, None] = servicer.request_manager.generate_request(obj, request.rid)
    return outputs


def _with_error(output: Output) -> Output:
    """Older servicers would end a stream that the scheduler has refused with 200."""
    ending = output.get("meta_info", {}).get("finish_reason") if isinstance(output, dict) else None
    if isinstance(ending, dict) and ending.get("type") == "abort" and ending.get("status_code"):
        return {"error": ending.get("message") or "The scheduler refused the request.", **output}
    return output
