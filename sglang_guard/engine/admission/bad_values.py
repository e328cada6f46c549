"""Errors that a request's own values cause in the front end. SGLang answers them with 500, which opens breakers.

Only the steps that turn a request into a scheduler's message are covered. They compute on the request and on nothing
that can fail by itself, so an error of a kind that a wrong value raises is the client's.
"""

from __future__ import annotations

import contextlib
import re
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from jinja2 import TemplateError
from pydantic import ValidationError

from sglang_guard.config import Settings
from sglang_guard.engine import compat
from sglang_guard.engine.boot.patching import Function, hook
from sglang_guard.engine.compat.messages import OPENAI
from sglang_guard.engine.objection import Objection, refuse
from sglang_guard.policy.causes import Cause

# Not OSError, MemoryError, ImportError or RuntimeError, which tell of the worker. SGLang makes a ValueError a 400.
_OF_A_WRONG_VALUE = (
    *(TypeError, AttributeError, LookupError, ArithmeticError, AssertionError, RecursionError),
    *(re.error, TemplateError),
)
_CHAT = f"{OPENAI}.serving_chat:OpenAIServingChat"
_COMPLETION = f"{OPENAI}.serving_completions:OpenAIServingCompletion"
_EMBEDDING = f"{OPENAI}.serving_embedding:OpenAIServingEmbedding"


def objection_to(error: BaseException) -> Objection | None:
    if not isinstance(error, _OF_A_WRONG_VALUE):
        return None
    reason = str(error)[:500].encode(errors="replace").decode()
    return Objection(
        Cause.INVALID_REQUEST, f"A value in this request cannot be used ({type(error).__name__}: {reason})."
    )


def functions_of(error: BaseException) -> set[str]:
    """The names of the functions that the error has passed through."""
    return {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}


def objection_to_body(error: Exception) -> Objection | None:
    """For an error that left a route: one from checking the body against its schema, or from quoting it back."""
    functions = functions_of(error)
    if "solve_dependencies" in functions:
        return objection_to(error)
    if isinstance(error, ValidationError) and error.title == "ResponseCreatedEvent":  # it only repeats the request
        return Objection(Cause.INVALID_REQUEST, f"A value cannot be used in a stream: {error.errors()[0]['msg']}.")
    if "render" in functions and "surrogates not allowed" in str(error):
        return Objection(Cause.INVALID_REQUEST, "A field holds text that is not valid Unicode.")
    return None


@contextlib.contextmanager
def blamed_on(request: Any, settings: Settings, unless: Callable[[Exception], bool] | None = None) -> Iterator[None]:
    """Turn such an error into a refusal of the request, `unless` it may be the worker's after all."""
    try:
        yield
    except _OF_A_WRONG_VALUE as error:
        if unless is None or not unless(error):
            refuse(settings, request, objection_to(error))
        raise


class OpenAIRequests:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    @hook(*(f"{handler}._validate_request" for handler in (_CHAT, _COMPLETION, _EMBEDDING)))
    @hook(*(f"{handler}._convert_to_internal_request" for handler in (_COMPLETION, _EMBEDDING)))
    def read(self, original: Function, handler: object, request: object, *args: Any, **kwargs: Any) -> object:
        """Answer 400 when a request's values break its validation or conversion."""
        with blamed_on(request, self._settings):
            return original(handler, request, *args, **kwargs)

    @hook(f"{_CHAT}._convert_to_internal_request", f"{_CHAT}._process_messages")
    def apply_template(self, original: Function, handler: object, request: object, *args: Any, **kwargs: Any) -> object:
        """The same for the chat template, unless a plain chat fails too: then the template is broken."""

        def plain_chat_fails(_: Exception) -> bool:
            chat = compat.upstream(f"{OPENAI}.protocol", "ChatCompletionRequest")
            try:
                original(handler, chat(messages=[{"role": "user", "content": "Hello"}]), None)
            except Exception:
                return True
            return False

        with blamed_on(request, self._settings, unless=plain_chat_fails):
            return original(handler, request, *args, **kwargs)
