"""Admission in the tokenizer, before a request reaches a scheduler and so before any page is reserved."""

from __future__ import annotations

import functools
from collections.abc import Sized
from typing import TYPE_CHECKING, Any

from sglang_guard.config import Settings
from sglang_guard.engine import commands, compat
from sglang_guard.engine.admission import internal_requests
from sglang_guard.engine.admission.bad_values import blame
from sglang_guard.engine.boot import run
from sglang_guard.engine.boot.patching import Function, hook, on_error
from sglang_guard.engine.compat.messages import HEALTH_CHECK_ID, IO
from sglang_guard.engine.compat.protocols import ApiRequest, TokenizerManager
from sglang_guard.engine.frontends import held_response
from sglang_guard.engine.objection import Objection, each, refuse, report
from sglang_guard.engine.peer_abort.tokenizer import TokenizerAborts, WaitingRequest
from sglang_guard.policy import fields
from sglang_guard.policy.capacity import Limits, Role
from sglang_guard.policy.causes import Cause
from sglang_guard.policy.notice import is_length_error, is_room

if TYPE_CHECKING:
    from sglang_guard.engine.tenants.tokenizer import TokenizerTenants

_MANAGER = f"{compat.TOKENIZER}:TokenizerManager"
_FAILED = Objection(Cause.ADMISSION_ERROR)


class TokenizerAdmission:
    def __init__(
        self, settings: Settings, manager: TokenizerManager, aborts: TokenizerAborts, tenants: TokenizerTenants | None
    ) -> None:
        self._settings, self._aborts, self._tenants = settings, aborts, tenants
        self._role = compat.role(manager)
        self._truncates = manager.allow_auto_truncate
        self._may_be_alone = self._role is Role.PREFILL and compat.prefill_answers_alone()

    @functools.cached_property
    def _limits(self) -> Limits:
        """Known only when the schedulers are ready, which is after this object is built."""
        return run.limits()

    @hook(f"{IO}:GenerateReqInput.normalize_batch_and_arguments", called_in=compat.TOKENIZER)
    @hook(f"{IO}:EmbeddingReqInput.normalize_batch_and_arguments", called_in=compat.TOKENIZER)
    def normalize(self, original: Function, obj: ApiRequest) -> None:
        """Answer 400 when a request's values cannot be split into items, or would make too many."""
        if flaw := fields.sample_count_flaw(getattr(obj, "sampling_params", None)):
            refuse(self._settings, obj, Objection(Cause.INVALID_REQUEST, flaw))
        try:
            original(obj)
            refuse(self._settings, obj, _objection_to_batch(obj))
        except Exception as error:
            blame(obj, self._settings, error)
            raise

    @hook(f"{_MANAGER}._tokenize_one_request", called_in=compat.TOKENIZER)
    async def tokenize_one(self, original: Function, manager: TokenizerManager, obj: ApiRequest) -> object:
        """Answer 400 when a request's values break tokenizing or its sampling parameters."""
        try:
            return await original(manager, obj)
        except Exception as error:
            blame(obj, self._settings, error)
            raise

    @hook(f"{_MANAGER}._batch_tokenize_and_process", called_in=compat.TOKENIZER)
    async def tokenize_batch(
        self, original: Function, manager: TokenizerManager, batch_size: int, obj: ApiRequest
    ) -> object:
        """The same for a batch."""
        try:
            return await original(manager, batch_size, obj)
        except Exception as error:
            blame(obj, self._settings, error)
            raise

    @hook(f"{_MANAGER}._init_req_state", called_in=compat.TOKENIZER)
    def init_req_state(
        self,
        original: Function,
        manager: TokenizerManager,
        obj: ApiRequest,
        request: object = None,
        *args: Any,
        **kwargs: Any,
    ) -> object:
        """Refuse unusable rooms and outsiders that skip the transfer; with tenants, name the caller."""
        caller = None
        if waiting := self._aborts.take(obj):  # None for the copies that SGLang makes for parallel sampling
            refuse(self._settings, obj, self._pair(obj, waiting) or _objection_to_names(manager, obj))
            if self._tenants is not None:  # after the pairing, so that a refusal ends the other leg
                caller = self._tenants.identify(obj, request)
        try:
            result = original(manager, obj, request, *args, **kwargs)
        except Exception as error:
            blame(obj, self._settings, error)
            raise
        if caller is not None:
            caller.remember(manager, obj)
        return result

    @hook(f"{_MANAGER}._validate_one_request", called_in=compat.TOKENIZER)
    def validate_one_request(
        self,
        original: Function,
        manager: TokenizerManager,
        obj: ApiRequest,
        input_ids: Sized | None,
        *args: Any,
        **kwargs: Any,
    ) -> object:
        """Refuse a prompt that this worker or its prefill cannot hold."""
        try:
            result = original(manager, obj, input_ids, *args, **kwargs)
        except ValueError as error:
            if is_length_error(str(error)) and self._settings.enforces("admission"):
                report(obj, Cause.TOO_LONG, True, {"prompt": len(input_ids or ()), "limit": self._limits.input_limit})
            raise
        refuse(self._settings, obj, self._measure(obj, 0 if input_ids is None else len(input_ids)))
        return result

    @hook(f"{_MANAGER}.convert_logprob_style", called_in=compat.TOKENIZER)
    def convert_logprob_style(
        self,
        original: Function,
        manager: TokenizerManager,
        meta_info: dict[str, Any],
        state: Any,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Look for no logprobs in a scheduler's refusal. It has none, and that would end the tokenizer."""
        ending = meta_info.get("finish_reason") or {}
        if state.output_token_logprobs_val or (ending.get("status_code") or 0) < 400:
            original(manager, meta_info, state, *args, **kwargs)

    @on_error("check a request's pairing", _FAILED)
    def _pair(self, obj: ApiRequest, waiting: WaitingRequest) -> Objection | None:
        """See that each item of a normalised request will have a hand-off of its own."""
        if not self._aborts.has_peer or not hasattr(obj, "bootstrap_host"):
            return None
        hosts, ports, rooms = each(obj.bootstrap_host), each(obj.bootstrap_port), each(obj.bootstrap_room)
        if compat.fake_host() in hosts:
            if internal_requests.is_internal.get():
                obj.routing_key = commands.mark()  # the scheduler lets no other request skip the transfer
            elif not self._settings.allow_fake_transfer:
                return Objection(Cause.SKIP_TRANSFER)
            return None
        if rooms[0] is None or (hosts[0] is None and self._may_be_alone):
            return None  # SGLang answers or refuses it without a peer
        size = 1 if obj.is_single else obj.batch_size
        if min(len(rooms), len(hosts), len(ports)) < size:
            return Objection(Cause.UNPAIRED)
        paired = {}
        for i in range(size):
            prefill = self._aborts.prefill(hosts[i], ports[i])
            if prefill is None or not is_room(rooms[i]):
                return Objection(Cause.UNPAIRED)
            paired[rooms[i]] = prefill
        if len(paired) < size or any(map(self._aborts.client.inbox.in_use, paired)):
            return Objection(Cause.DUPLICATE_ROOM)  # the peer is not told: it would end the room's first request
        waiting.pair(paired)
        return Objection(Cause.PARALLEL_SAMPLING) if obj.parallel_sample_num > 1 else None  # all samples get one room

    @on_error("check a request's length", _FAILED)
    def _measure(self, obj: ApiRequest, length: int) -> Objection | None:
        limit = self._limits.input_limit
        if self._truncates:
            length, limit = compat.truncated_length(length, self._limits.engine_limit), self._limits.queue_limit
        if self._role is Role.DECODE and self._aborts.has_peer and is_room(getattr(obj, "bootstrap_room", None)):
            prefill = self._aborts.prefill(obj.bootstrap_host, obj.bootstrap_port)
            if prefill is not None and prefill.input_limit is not None:
                limit = min(limit, prefill.input_limit)
        if length > limit:
            return Objection(Cause.TOO_LONG, compat.length_error(length, limit), {"prompt": length, "limit": limit})
        return None


def _objection_to_batch(obj: ApiRequest) -> Objection | None:
    if obj.is_single:
        return None
    if obj.batch_size < 1:
        return Objection(Cause.EMPTY_PROMPT)
    if isinstance(obj.input_ids, list) and obj.input_ids and isinstance(obj.input_ids[0], int):
        return Objection(Cause.INVALID_REQUEST, "With a list of texts, input_ids must hold one list for each.")
    if getattr(obj, "parallel_sample_num", 1) < 1:
        return Objection(Cause.INVALID_REQUEST, "n must be at least 1.")
    return None


@on_error("check a request's id and labels", _FAILED)
def _objection_to_names(manager: Any, obj: Any) -> Objection | None:
    # A busy scheduler drops a request that is named like a health check, and its other leg would wait in vain.
    for rid in each(obj.rid) if held_response.current.get() is not None else ():
        if str(rid).startswith(HEALTH_CHECK_ID):
            return Objection(Cause.INVALID_REQUEST, f"rid must not begin with {HEALTH_CHECK_ID}.")
    counted = getattr(obj, "custom_labels", None) and manager.enable_metrics and obj.log_metrics
    if counted and (flaw := fields.label_flaw(obj.custom_labels, manager.metrics_collector.labels)):
        return Objection(Cause.INVALID_REQUEST, flaw)
    return None
