"""A stream of /v1/responses that a scheduler has refused must not look like an empty answer."""

from __future__ import annotations

from sglang_guard.engine.compat.messages import OPENAI
from sglang_guard.engine.hooks.patching import Function, hook


class FailedResponses:
    @hook(f"{OPENAI}.serving_responses:OpenAIServingResponses._status_from_finish_reason", fixed_in="0.5.20")
    def status(self, original: Function, finish_reason: object) -> object:
        """Give an aborted response the status `failed`, not `completed`."""
        is_abort = isinstance(finish_reason, dict) and finish_reason.get("type") == "abort"
        return "failed" if is_abort else original(finish_reason)
