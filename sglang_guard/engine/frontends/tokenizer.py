"""A request's way through SGLang's tokenizer, in order. Before any page is reserved, it is refused or it is stamped."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Sized
from typing import Any

from sglang_guard.config import Settings
from sglang_guard.engine import compat
from sglang_guard.engine.compat import messages
from sglang_guard.engine.compat.messages import HEALTH_CHECK_ID, IO
from sglang_guard.engine.compat.protocols import ApiRequest, TokenizerManager
from sglang_guard.engine.copies.receipt import inputs
from sglang_guard.engine.frontends import held_response
from sglang_guard.engine.frontends.intake import FAILED, Intake, Output
from sglang_guard.engine.hooks import calls, commands, run
from sglang_guard.engine.hooks.calls import each, refuse
from sglang_guard.engine.hooks.patching import Function, hook, on_error
from sglang_guard.engine.hooks.records import attach_guard, record
from sglang_guard.engine.tenants import callers, keys
from sglang_guard.engine.tenants.callers import Caller
from sglang_guard.engine.tenants.tokenizer import Tenancy, Tenants
from sglang_guard.engine.upstream_fixes.bad_values import blame
from sglang_guard.policy import fields
from sglang_guard.policy.refusal import Cause, Refusal

_MANAGER = f"{compat.TOKENIZER}:TokenizerManager"


class TokenizerGuard:
    def __init__(self, settings: Settings, manager: TokenizerManager, tenants: Tenants, report: run.Report) -> None:
        self._settings, self.manager, self.tenants, self.report = settings, manager, tenants, report
        self.intake = Intake(settings, manager.server_args, lambda message: manager._dispatch_to_scheduler(message))

    @hook(f"{_MANAGER}.generate_request")
    def generate_request(
        self, original: Function, manager: TokenizerManager, obj: ApiRequest, *args: object, **kwargs: object
    ) -> AsyncGenerator[Output, None]:
        """Follow a request to its first output; end its other leg if it ends before that."""
        return self.intake.follow(obj, original(manager, obj, *args, **kwargs))

    @hook(f"{IO}:GenerateReqInput.normalize_batch_and_arguments", called_in=compat.TOKENIZER)
    @hook(f"{IO}:EmbeddingReqInput.normalize_batch_and_arguments", called_in=compat.TOKENIZER)
    def normalize(self, original: Function, obj: ApiRequest) -> None:
        """Answer 400 if a request cannot be split into items, or into too many. Add its tenant's tag to its ids."""
        chose_id = obj.rid is not None
        if flaw := fields.sample_count_flaw(getattr(obj, "sampling_params", None)):
            refuse(self._settings, obj, Refusal(Cause.INVALID_REQUEST, flaw))
        try:
            original(obj)
            keys.tag_request(obj, chose_id)
            if not obj.is_single and (refusal := _refusal_of_batch(obj)):
                refuse(self._settings, obj, refusal)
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
        *args: object,
        **kw: object,
    ) -> object:
        """Refuse unusable rooms and outsiders that skip the transfer; name the tenant."""
        # The copies that SGLang makes for parallel sampling have no leg.
        if leg := self.intake.arriving.pop(id(obj), None):
            refusal = self.intake.pair(obj, leg, getattr(obj, "parallel_sample_num", 1))
            if refusal := refusal or _refusal_of_names(manager, obj, leg.response is not None):
                refuse(self._settings, obj, refusal)
            tenancy = self.tenants.identify(obj, request)  # after the pairing, so that a refusal ends the other leg
            if leg.response is not None and leg.response.unchecked > 0 and not obj.is_single:
                leg.response.unchecked = obj.batch_size
        else:
            tenancy = Tenancy(callers.current.get() or Caller())
        try:
            result = original(manager, obj, request, *args, **kw)
        except Exception as error:
            blame(obj, self._settings, error)
            raise
        tenancy.remember(manager, obj)
        return result

    @hook(f"{_MANAGER}._tokenize_one_request", called_in=compat.TOKENIZER)
    async def tokenize_one(self, original: Function, manager: TokenizerManager, obj: ApiRequest) -> object:
        """Answer 400 if a request's values break tokenizing. Otherwise add its trace, and release its HTTP status."""
        try:
            media = inputs.media_as_sent(obj)  # before SGLang decodes them
            tokenized = await original(manager, obj)
        except Exception as error:
            blame(obj, self._settings, error)
            raise
        calls.attach_trace(tokenized, media)
        if (response := held_response.current.get()) is not None:
            await response.checked(1)
        return tokenized

    @hook(f"{_MANAGER}._batch_tokenize_and_process", called_in=compat.TOKENIZER)
    async def tokenize_batch(
        self, original: Function, manager: TokenizerManager, batch_size: int, obj: ApiRequest
    ) -> object:
        """Answer 400 if a batch's values break tokenizing. Otherwise add its trace, and release its HTTP status."""
        try:
            batch = await original(manager, batch_size, obj)
        except Exception as error:
            blame(obj, self._settings, error)
            raise
        for tokenized in batch:
            calls.attach_trace(tokenized)
        if (response := held_response.current.get()) is not None:
            await response.checked(batch_size)
        return batch

    @hook(f"{_MANAGER}._validate_one_request", called_in=compat.TOKENIZER)
    def validate_one_request(
        self,
        original: Function,
        manager: TokenizerManager,
        obj: ApiRequest,
        input_ids: Sized | None,
        *args: object,
        **kw: object,
    ) -> object:
        """Refuse a prompt that this worker cannot hold."""
        try:
            result = original(manager, obj, input_ids, *args, **kw)
        except ValueError as error:
            if refusal := self._as_too_long(manager, obj, len(input_ids or ()), error):
                calls.report(obj, refusal, self._settings.enforces("admission"))
                attach_guard(error, refusal)
            raise
        if refusal := self.intake.measure(0 if input_ids is None else len(input_ids)):
            refuse(self._settings, obj, refusal)
        return result

    @hook(f"{_MANAGER}._create_tokenized_object", called_in=compat.TOKENIZER)
    def create_tokenized_object(
        self, original: Function, manager: TokenizerManager, obj: ApiRequest, *args: object, **kwargs: object
    ) -> object:
        """Stamp each item with its namespace, its owner and the end of its public prefix."""
        tokenized = original(manager, obj, *args, **kwargs)
        state = manager.rid_to_state.get(str(obj.rid))
        self.tenants.stamp(Tenancy() if state is None else record(state, Tenancy), tokenized)
        return tokenized

    @on_error("tell whether a request is too long", None)
    def _as_too_long(self, manager: TokenizerManager, obj: ApiRequest, length: int, error: Exception) -> Refusal | None:
        """SGLang's own refusal, if the numbers say that it is for the length."""
        limit = min(self.intake.limits.input_limit, messages.room_for_prompt(manager, obj))
        return Refusal(Cause.TOO_LONG, str(error), prompt=length, limit=limit) if length > limit else None


def _refusal_of_batch(obj: ApiRequest) -> Refusal | None:
    if obj.batch_size < 1:
        return Refusal(Cause.EMPTY_PROMPT)
    if isinstance(obj.input_ids, list) and obj.input_ids and isinstance(obj.input_ids[0], int):
        return Refusal(Cause.INVALID_REQUEST, "With a list of texts, input_ids must hold one list for each.")
    if getattr(obj, "parallel_sample_num", 1) < 1:
        return Refusal(Cause.INVALID_REQUEST, "n must be at least 1.")
    return None


@on_error("check a request's id and labels", FAILED)
def _refusal_of_names(manager: Any, obj: Any, is_from_client: bool) -> Refusal | None:
    if any(map(commands.reads_as_one, each(obj.rid))):
        return Refusal(Cause.INVALID_REQUEST, "rid must not begin with sglang-guard-.")
    # A busy scheduler drops a request that is named like a health check, and its other leg would wait in vain.
    for rid in each(obj.rid) if is_from_client else ():
        if str(rid).startswith(HEALTH_CHECK_ID):
            return Refusal(Cause.INVALID_REQUEST, f"rid must not begin with {HEALTH_CHECK_ID}.")
    counted = getattr(obj, "custom_labels", None) and manager.enable_metrics and obj.log_metrics
    if counted and (flaw := fields.label_flaw(obj.custom_labels, manager.metrics_collector.labels)):
        return Refusal(Cause.INVALID_REQUEST, flaw)
    return None
