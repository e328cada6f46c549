"""Errors that a request's own values cause in the front end. SGLang answers them with 500, which opens breakers.

Only the steps that turn a request into a scheduler's message are covered. They compute on the request and on nothing
that can fail by itself, so an error of a kind that a wrong value raises is the client's.
"""

from __future__ import annotations

import re
import traceback
from typing import Any

from jinja2 import TemplateError
from pydantic import ValidationError

from sglang_guard.config import Settings
from sglang_guard.engine import compat
from sglang_guard.engine.compat.messages import OPENAI
from sglang_guard.engine.hooks.calls import refuse
from sglang_guard.engine.hooks.patching import Function, hook
from sglang_guard.policy.fields import NOT_UNICODE
from sglang_guard.policy.refusal import Cause, Refusal

# Not OSError, MemoryError, ImportError or RuntimeError, which tell of the worker. SGLang makes a ValueError a 400.
_WRONG_VALUE_ERRORS = (
    *(TypeError, AttributeError, LookupError, ArithmeticError, AssertionError, RecursionError),
    *(re.error, TemplateError),
)
_CHAT = f"{OPENAI}.serving_chat:OpenAIServingChat"
_COMPLETION = f"{OPENAI}.serving_completions:OpenAIServingCompletion"
_EMBEDDING = f"{OPENAI}.serving_embedding:OpenAIServingEmbedding"


def refusal_for(error: BaseException) -> Refusal | None:
    if not isinstance(error, _WRONG_VALUE_ERRORS):
        return None
    reason = str(error)[:500].encode(errors="replace").decode()
    return Refusal(Cause.INVALID_REQUEST, f"A value in this request cannot be used ({type(error).__name__}: {reason}).")


def _functions_of(error: BaseException) -> set[str]:
    """The names of the functions that the error has passed through."""
    return {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}


def refusal_for_body(error: Exception) -> Refusal | None:
    """For an error that left a route: one from checking the body against its schema, or from quoting it back."""
    functions = _functions_of(error)
    if "solve_dependencies" in functions:
        return refusal_for(error)
    if isinstance(error, ValidationError) and error.title == "ResponseCreatedEvent":  # it only repeats the request
        return Refusal(Cause.INVALID_REQUEST, f"A value cannot be used in a stream: {error.errors()[0]['msg']}.")
    if "render" in functions and "surrogates not allowed" in str(error):
        return Refusal(Cause.INVALID_REQUEST, NOT_UNICODE)
    return None


def blame(request: Any, settings: Settings, error: Exception) -> None:
    """Refuse the request, if this error is of a kind that a wrong value raises.

    Media go through other libraries, devices and servers, so an error there may well be the worker's.
    """
    is_of_media = any("mm_data" in name or "mm_features" in name for name in _functions_of(error))
    if not is_of_media and (refusal := refusal_for(error)) is not None:
        refuse(settings, request, refusal)


class OpenAIRequests:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    @hook(*(f"{handler}._validate_request" for handler in (_CHAT, _COMPLETION, _EMBEDDING)))
    @hook(*(f"{handler}._convert_to_internal_request" for handler in (_COMPLETION, _EMBEDDING)))
    def read(self, original: Function, handler: object, request: object, *args: object, **kwargs: object) -> object:
        """Answer 400 when an OpenAI request's values break its validation or conversion."""
        try:
            return original(handler, request, *args, **kwargs)
        except Exception as error:
            blame(request, self._settings, error)
            raise

    @hook(f"{OPENAI}.serving_score:OpenAIServingScore._convert_to_internal_request")
    def read_labels(self, original: Function, handler: Any, request: Any, *args: object, **kwargs: object) -> object:
        """Answer 400 to a request for the scores of no tokens. Older releases compute it, and then answer 500."""
        if request.label_token_ids == [] and handler.tokenizer_manager.is_generation:
            refuse(self._settings, request, Refusal(Cause.INVALID_REQUEST, "label_token_ids must not be empty."))
        return original(handler, request, *args, **kwargs)

    @hook(f"{_CHAT}._convert_to_internal_request", f"{_CHAT}._process_messages")
    def apply_template(
        self, original: Function, handler: object, request: object, *args: object, **kwargs: object
    ) -> object:
        """Answer 400 when a chat breaks the template. If a plain chat fails too, the template is at fault."""
        try:
            return original(handler, request, *args, **kwargs)
        except _WRONG_VALUE_ERRORS as error:
            if _serves_a_plain_chat(original, handler):
                blame(request, self._settings, error)
            raise


def _serves_a_plain_chat(step: Function, handler: object) -> bool:
    chat = compat.upstream(f"{OPENAI}.protocol", "ChatCompletionRequest")
    try:
        step(handler, chat(messages=[{"role": "user", "content": "Hello"}]), None)
    except Exception:
        return False
    return True
