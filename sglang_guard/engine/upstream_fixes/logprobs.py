"""Two requests for logprobs that end a process."""

from __future__ import annotations

from typing import Any

from sglang_guard.engine import compat
from sglang_guard.engine.compat.messages import LOGPROBS
from sglang_guard.engine.hooks.patching import Function, hook


class SharedBatches:
    @hook(f"{LOGPROBS}:get_token_ids_logprobs", called_in=LOGPROBS, fixed_in="1.0.1")
    def get_token_ids_logprobs(self, original: Function, *args: object, **kwargs: object) -> object:
        """Keep the scheduler alive when a request with token_ids_logprob shares a batch with one without."""
        values, ids = original(*args, **kwargs)
        tensor = next((row for row in values if not isinstance(row, list)), None)
        return values if tensor is None else [row if len(row) else tensor[:0] for row in values], ids


class RefusedLogprobs:
    @hook(f"{compat.TOKENIZER}:TokenizerManager.convert_logprob_style", called_in=compat.TOKENIZER)
    def convert_logprob_style(
        self,
        original: Function,
        manager: object,
        meta_info: dict[str, Any],
        state: Any,
        *args: object,
        **kwargs: object,
    ) -> None:
        """Keep the tokenizer alive when a scheduler refuses a request for logprobs, and so sends none."""
        ending = meta_info.get("finish_reason") or {}
        if state.output_token_logprobs_val or (ending.get("status_code") or 0) < 400:
            original(manager, meta_info, state, *args, **kwargs)
