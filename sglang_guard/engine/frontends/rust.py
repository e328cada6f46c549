"""SGLang's Rust front end. It runs inside a scheduler's process, and gives that scheduler requests already tokenized.

Each data-parallel group has such a listener. What is changed here, SGLang then sends to the group's other ranks.
"""

from __future__ import annotations

import contextlib
import hmac
import threading
import time
from types import SimpleNamespace
from typing import Any

import requests
from yarl import URL

from sglang_guard import http
from sglang_guard.engine import compat, peer_port
from sglang_guard.engine.compat import front_ends
from sglang_guard.engine.compat.front_ends import RUST, RUST_WARMUPS
from sglang_guard.engine.hooks import commands, patching, run, tracing
from sglang_guard.engine.hooks.patching import Function, hook, on_error
from sglang_guard.engine.hooks.rank import Rank
from sglang_guard.engine.objection import Objection, Refused, refuse
from sglang_guard.engine.peer_abort.rust import RustAborts
from sglang_guard.engine.tenants.tokenizer import Tenants
from sglang_guard.events import NO_TRACE
from sglang_guard.policy.capacity import Role
from sglang_guard.policy.refusal import Cause

_SERVER = f"{RUST}:RustServer"
_ANNOUNCE_EVERY_S = 10.0


def protect(rank: Rank) -> list[patching.Wrapper]:
    intake = RustIntake(rank)
    attached = patching.attach(intake)
    intake.report.hooks = patching.confirm(attached)
    threading.Thread(target=intake.follow_listener, name="sglang-guard-listener", daemon=True).start()
    return attached


class RustLimits:
    @hook(f"{RUST}:_build_server_args", called_in=RUST)
    def build_server_args(self, original: Function, scheduler: Any, *, extension: Any, **kwargs: Any) -> object:
        """Leave a prompt that only the pool rules out to the scheduler. Rust would refuse it and tell no other leg."""

        def build(**fields: Any) -> object:
            limits = dict.fromkeys(("max_req_len", "max_req_input_len"), scheduler.model_config.context_len)
            return extension.ServerArgs(**{name: limits.get(name, value) for name, value in fields.items()})

        if scheduler.server_args.disaggregation_mode == "null":  # the scheduler does not know its role yet
            return original(scheduler, extension=extension, **kwargs)
        return original(scheduler, extension=SimpleNamespace(**vars(extension) | {"ServerArgs": build}), **kwargs)


class RustWarmups:
    @hook(f"{RUST_WARMUPS}:_ListenerClient.__init__", optional=True)
    def init_client(self, original: Function, client: Any, *args: Any, **kwargs: Any) -> None:
        """Sign the requests of --warmups with a secret of this launch. Rust passes no header on, so it is their id."""
        original(client, *args, **kwargs)
        payload = client._payload
        client._payload = lambda request: {**payload(request), "rid": run.current().token}


class RustIntake:
    def __init__(self, rank: Rank) -> None:
        scheduler: Any = rank.scheduler
        self._rank, self._warming_up = rank, True
        self._warmup_is_due = not scheduler.server_args.skip_server_warmup
        self._url = URL.build(
            scheme="http", host=compat.reachable(scheduler.server_args.host), port=scheduler.rust_server.http_port
        )
        self.report = run.Report(kind="tokenizer", truncates=scheduler.server_args.allow_auto_truncate)
        self.report.traits["context length"] = rank.limits.context
        self._tenants = Tenants(rank.settings, scheduler, None, self.report)
        self._aborts = RustAborts(rank, self.report.traits)
        commands.take_relayed(self._aborts.for_schedulers.append, self._aborts.loop, self.report)

    @hook(f"{_SERVER}._admit", called_in=RUST)
    def admit(self, original: Function, server: Any, *args: Any, **kwargs: Any) -> object:
        """Mark the server's own requests; refuse a room that is in use; name the tenant; follow the hand-off."""
        obj = original(server, *args, **kwargs)
        if isinstance(obj, compat.upstream(compat.SCHEDULER, "AbortReq")):
            self._aborts.hang_up(obj.rid)
        elif hasattr(obj, "bootstrap_room") and (refusal := self._check(obj)) is not None:
            abort = commands.abort_message(obj.rid)
            abort.finished_reason = refusal.as_finish()
            server.push_abort(
                abort, SimpleNamespace(origin_input_ids=obj.input_ids, cached_tokens=0, reasoning_tokens=0)
            )
            raise refusal  # SGLang then drops the request, and frees its media
        return obj

    @hook(f"{_SERVER}.drain")
    def drain(self, original: Function, server: object, *args: Any, **kwargs: Any) -> list[object]:
        """Put the guard's commands ahead of the new requests."""
        queued = self._aborts.for_schedulers
        return [queued.popleft() for _ in range(len(queued))] + list(original(server, *args, **kwargs))

    @hook(f"{_SERVER}.push_generation")
    def push_generation(self, original: Function, server: object, payload: Any, *args: Any, **kwargs: Any) -> None:
        """Tell the other leg of a refusal, and give a request that it has ended its status."""
        if self._aborts.waiting:
            self._settle_batch(payload)
        original(server, payload, *args, **kwargs)

    @hook(f"{_SERVER}.push_abort")
    def push_abort(self, original: Function, server: object, abort: Any, req: object) -> None:
        """The same for a request that ends in a queue."""
        self._settle_abort(abort)
        original(server, abort, req)

    def follow_listener(self) -> None:
        """Report this process once Rust's warm-up is over. On prefill, keep telling peers the status server's port."""
        announces = self._rank.role is Role.PREFILL and self._rank.scheduler.server_args.node_rank == 0
        while self._warming_up or announces:
            with contextlib.suppress(requests.RequestException), http.session() as session:
                if announces:
                    peer_port.announce(self._url, run.current().status_port)
                if self._warming_up and session.get(str(self._url / "health"), timeout=60).ok:
                    self._warming_up = False
                    run.publish(self.report)
            time.sleep(0.1 if self._warming_up else _ANNOUNCE_EVERY_S)

    @on_error("check a request's pairing", Refused(Cause.ADMISSION_ERROR.status, Cause.ADMISSION_ERROR.message))
    def _check(self, obj: Any) -> Refused | None:
        if front_ends.is_rust_health_check(obj) or (self._warming_up and self._is_warmup(obj)):
            obj.routing_key, obj.cache_salt = commands.mark(), None
            return None
        if obj.routing_key == commands.mark():  # which holds no secret where ranks may join at any time
            obj.routing_key = None
        tracing.current.set(NO_TRACE)
        try:
            if self._aborts.has_peer(obj):
                if self._aborts.in_use(obj.bootstrap_room):  # the peer is not told: it would end the first request
                    refuse(self._rank.settings, obj, Objection(Cause.DUPLICATE_ROOM))
                else:
                    self._aborts.follow(obj)
            self._tenants.stamp(self._tenants.identify(obj), obj)
            self._aborts.note_trace(obj.rid)
            tracing.attach(obj, tracing.current.get())
        except Refused as refusal:
            return refusal
        return None

    def _is_warmup(self, obj: Any) -> bool:
        """A signed request of --warmups, or the first request that has the content of Rust's own warm-up."""
        if hmac.compare_digest(obj.rid.partition("#")[0].encode(), run.current().token.encode()):
            return True
        if not self._warmup_is_due or (self._rank.transfers and obj.bootstrap_host != compat.fake_host()):
            return False
        self._warmup_is_due = not front_ends.is_like_rust_warmup(obj, self._rank.role is not Role.DECODE)
        return not self._warmup_is_due

    @on_error("tell the other leg of a refusal", None)
    def _settle_batch(self, payload: Any) -> None:
        for rid in self._aborts.waiting.keys() & payload.rids:
            row = payload.rids.index(rid)
            payload.finished_reasons[row] = self._aborts.settle(rid, payload.finished_reasons[row])

    @on_error("tell the other leg of a refusal", None)
    def _settle_abort(self, abort: Any) -> None:
        plain = {"type": "abort", "message": abort.abort_message or "Aborted."}
        if (finish := self._aborts.settle(abort.rid, abort.finished_reason or plain)) is not plain:
            abort.finished_reason = finish
