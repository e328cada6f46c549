"""Admission in the tokenizer, before a request reaches a scheduler and so before any page is reserved."""

from __future__ import annotations

from collections.abc import Sized
from typing import Any

from sglang_guard.config import Settings
from sglang_guard.engine import compat
from sglang_guard.engine.compat.messages import HEALTH_CHECK_ID, IO
from sglang_guard.engine.compat.protocols import ApiRequest, TokenizerManager
from sglang_guard.engine.copies.receipt import inputs
from sglang_guard.engine.frontends import held_response
from sglang_guard.engine.frontends.intake import FAILED, Pairing
from sglang_guard.engine.hooks import tracing
from sglang_guard.engine.hooks.patching import Function, hook, on_error
from sglang_guard.engine.objection import Objection, each, refuse, report
from sglang_guard.engine.peer_abort.tokenizer import TokenizerAborts
from sglang_guard.engine.tenants import callers, keys
from sglang_guard.engine.tenants.callers import Caller
from sglang_guard.engine.tenants.tokenizer import Tenancy, Tenants
from sglang_guard.engine.upstream_fixes.bad_values import blame
from sglang_guard.policy import fields
from sglang_guard.policy.notice import is_length_error
from sglang_guard.policy.refusal import Cause

_MANAGER = f"{compat.TOKENIZER}:TokenizerManager"


class TokenizerAdmission:
    def __init__(
        self, settings: Settings, manager: TokenizerManager, aborts: TokenizerAborts, tenants: Tenants
    ) -> None:
        self._settings, self._aborts, self._tenants = settings, aborts, tenants
        self._pairing = Pairing(settings, aborts, manager.allow_auto_truncate)

    @hook(f"{IO}:GenerateReqInput.normalize_batch_and_arguments", called_in=compat.TOKENIZER)
    @hook(f"{IO}:EmbeddingReqInput.normalize_batch_and_arguments", called_in=compat.TOKENIZER)
    def normalize(self, original: Function, obj: ApiRequest) -> None:
        """Answer 400 when a request's values cannot be split into items, or would make too many. Tag its keys."""
        chose_id = obj.rid is not None
        if flaw := fields.sample_count_flaw(getattr(obj, "sampling_params", None)):
            refuse(self._settings, obj, Objection(Cause.INVALID_REQUEST, flaw))
        try:
            original(obj)
            keys.tag_request(obj, chose_id)
            refuse(self._settings, obj, _objection_to_batch(obj))
        except Exception as error:
            blame(obj, self._settings, error)
            raise

    @hook(f"{_MANAGER}._tokenize_one_request", called_in=compat.TOKENIZER)
    async def tokenize_one(self, original: Function, manager: TokenizerManager, obj: ApiRequest) -> object:
        """Answer 400 when a request's values break tokenizing or its sampling parameters."""
        try:
            media = inputs.media_as_sent(obj)  # before SGLang decodes them
            tokenized = await original(manager, obj)
        except Exception as error:
            blame(obj, self._settings, error)
            raise
        tracing.attach(tokenized, tracing.current.get(), media)
        return tokenized

    @hook(f"{_MANAGER}._batch_tokenize_and_process", called_in=compat.TOKENIZER)
    async def tokenize_batch(
        self, original: Function, manager: TokenizerManager, batch_size: int, obj: ApiRequest
    ) -> object:
        """The same for a batch."""
        try:
            batch = await original(manager, batch_size, obj)
        except Exception as error:
            blame(obj, self._settings, error)
            raise
        for tokenized in batch:
            tracing.attach(tokenized, tracing.current.get())
        return batch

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
        """Refuse unusable rooms and outsiders that skip the transfer; name the tenant."""
        if waiting := self._aborts.take(obj):  # None for the copies that SGLang makes for parallel sampling
            objection = self._pairing.pair(obj, waiting, getattr(obj, "parallel_sample_num", 1))
            refuse(self._settings, obj, objection or _objection_to_names(manager, obj))
            tenancy = self._tenants.identify(obj, request)  # after the pairing, so that a refusal ends the other leg
            waiting.trace = tracing.current.get()
        else:
            tenancy = Tenancy(callers.current.get() or Caller())
        try:
            result = original(manager, obj, request, *args, **kwargs)
        except Exception as error:
            blame(obj, self._settings, error)
            raise
        tenancy.remember(manager, obj)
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
                counts = {"prompt": len(input_ids or ()), "limit": self._pairing.limits.input_limit}
                report(obj, Cause.TOO_LONG, True, counts)
            raise
        refuse(self._settings, obj, self._pairing.measure(obj, 0 if input_ids is None else len(input_ids)))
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


@on_error("check a request's id and labels", FAILED)
def _objection_to_names(manager: Any, obj: Any) -> Objection | None:
    # A busy scheduler drops a request that is named like a health check, and its other leg would wait in vain.
    for rid in each(obj.rid) if held_response.current.get() is not None else ():
        if str(rid).startswith(HEALTH_CHECK_ID):
            return Objection(Cause.INVALID_REQUEST, f"rid must not begin with {HEALTH_CHECK_ID}.")
    counted = getattr(obj, "custom_labels", None) and manager.enable_metrics and obj.log_metrics
    if counted and (flaw := fields.label_flaw(obj.custom_labels, manager.metrics_collector.labels)):
        return Objection(Cause.INVALID_REQUEST, flaw)
    return None
