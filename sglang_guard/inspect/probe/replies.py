"""What a service sent back, whatever its shape."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from sglang_guard.inspect.client import at, count, load_json


@dataclass(frozen=True)
class Reply:
    status: int = 0  # 0 without a whole HTTP reply
    seconds: float = 0.0
    fault: str = ""  # in our words, what made it neither an answer nor a refusal
    text: str = ""  # the answer or the error. It may hold a real customer's words.
    logprobs: tuple[float, ...] = ()
    prompt_tokens: int | None = None
    cached_tokens: int = 0
    unfinished: bool = False  # the answer used every token that it was allowed

    @property
    def answered(self) -> bool:
        return self.status == 200 and not self.fault

    @property
    def refused(self) -> bool:
        return self.status != 200 and not self.fault

    @property
    def summary(self) -> str:
        return self.fault or f"HTTP {self.status}"


def parse(status: int, body: str, seconds: float) -> Reply:
    """Read a chat completion, whole or streamed."""
    if status != 200:
        refusal = 400 <= status < 500 and status != 408
        return Reply(status, seconds, "" if refusal else f"HTTP {status}", body)
    events = [data.strip() for data in re.findall(r"(?m)^data:(.*)", body)] or [body]
    parts = [load_json(event) for event in events if event not in ("", "[DONE]")]
    choices = [choice for part in parts if isinstance(choice := at(part, "choices", 0), dict)]
    if any(at(part, "error") or at(part, "object") == "error" for part in parts):
        return Reply(status, seconds, "HTTP 200 with an error inside", body)
    if not choices or None in parts:
        return Reply(status, seconds, "HTTP 200 that is no chat completion", body)
    usage = next((at(part, "usage") for part in reversed(parts) if at(part, "usage")), None)
    cached = at(usage, "prompt_tokens_details", "cached_tokens") or at(usage, "prompt_cache_hit_tokens")
    return Reply(
        status,
        seconds,
        text="".join(map(_text, choices)),
        logprobs=tuple(value for choice in choices for value in _logprobs(choice)),
        prompt_tokens=count(at(usage, "prompt_tokens")) or None,
        cached_tokens=count(cached),
        unfinished=any(choice.get("finish_reason") == "length" for choice in choices),
    )


def _text(choice: dict[str, Any]) -> str:
    message = choice.get("message") or choice.get("delta")
    fields = (at(message, name) for name in ("reasoning_content", "reasoning", "content"))
    return "".join(field for field in fields if isinstance(field, str))


def _logprobs(choice: dict[str, Any]) -> list[float]:
    tokens = at(choice, "logprobs", "content")
    values = [at(token, "logprob") for token in tokens] if isinstance(tokens, list) else []
    return [float(value) for value in values if isinstance(value, int | float) and abs(value) < 1e9]
