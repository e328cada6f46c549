"""Public prefixes in the tokenizer: from what the operator declared to the tokens that are in effect."""

from __future__ import annotations

import copy

from sglang_guard import metrics
from sglang_guard.engine import compat
from sglang_guard.engine.compat import cache
from sglang_guard.engine.compat.protocols import TemplateManager, TokenizerManager
from sglang_guard.engine.hooks import run
from sglang_guard.engine.tenants import setup
from sglang_guard.events import logger
from sglang_guard.policy import prefixes

# A tokenizer may join the end of a prefix with what follows. Only the tokens that all of these leave alone are public.
_SEQUELS = ("", "a", "ing", "Z", "0", " ", " a", "\n", "\n\n", ".", ",", '"', "é", "世")


def tokenize(manager: TokenizerManager, templates: TemplateManager | None) -> dict[str, list[int]]:
    """Each declared prefix as this server's tokenizer and chat template will render it, by path.

    This happens once. A template that inserts today's date stops matching the next day, and shares nothing from then
    on.
    """
    found = {}
    for path, declared in setup.current().declared.items():
        try:
            found[path] = _tokens(declared, manager, templates)
        except ValueError as error:
            raise setup.unusable("public_prefix", path, error) from None
    return found


def _tokens(declared: prefixes.Declared, manager: TokenizerManager, templates: TemplateManager | None) -> list[int]:
    if isinstance(declared, list):
        if max(declared) >= manager.model_config.vocab_size:
            raise ValueError(f"it has a token id beyond this model's {manager.model_config.vocab_size} tokens")
        return declared
    if manager.tokenizer is None:
        raise ValueError("this server has no tokenizer; give the prefix as a JSON list of token ids")
    if isinstance(declared, str):
        return prefixes.common_start([manager.tokenizer.encode(declared + sequel) for sequel in _SEQUELS])
    if templates is None:
        raise ValueError("the Rust front end renders chats itself; give the prefix as text or as a list of token ids")
    chat = manager.serving_chat_class(manager, templates)

    def render(role: str, content: str) -> list[int]:
        fields = copy.deepcopy({**declared, "model": manager.served_model_name})
        if fields.pop(prefixes.OPEN_ENDED, False):
            fields["messages"][-1]["content"] += content
        fields["messages"].append({"role": role, "content": content})
        request = chat._convert_to_internal_request(compat.upstream(cache.CHAT, "ChatCompletionRequest")(**fields))[0]
        if request.contains_mm_input():
            raise ValueError("images, video and audio cannot be public")
        return list(manager.tokenizer.encode(request.text) if request.input_ids is None else request.input_ids)

    prompts: list[list[int]] = []
    errors = []
    for role in ("user", "assistant"):
        try:
            prompts += [render(role, f"{sequel}?") for sequel in _SEQUELS]
        except Exception as error:  # a template may insist on whose turn it is
            errors.append(error)
    if not prompts:
        raise ValueError(f"SGLang cannot render these chat messages: {str(errors[0])[:300]}")
    return prefixes.common_start(prompts)


def lengths_in_effect(lengths: list[int]) -> list[int]:
    """How many tokens of each prefix are public, now that the schedulers have said what they can share."""
    pages, limit = _pages(), run.limits().input_limit
    return [prefixes.public_length(length, max(pages), limit) if all(pages) else 0 for length in lengths]


def _pages() -> list[int]:
    return [report.public_page for report in run.reports("scheduler") if report.hooks]


def in_effect(tokens: dict[str, list[int]]) -> prefixes.Boundaries:
    usable, pages = [], _pages()
    for (path, ids), length in zip(tokens.items(), lengths_in_effect(list(map(len, tokens.values()))), strict=True):
        if length:
            usable.append(ids[:length])
            logger.info("sglang-guard: %d tokens of %r are public", length, path)
        elif all(pages):
            reason = "leave no room for a prompt" if len(ids) >= max(pages) else f"do not fill a page of {max(pages)}"
            logger.warning("sglang-guard: %r stays private: its %d tokens %s.", path, len(ids), reason)
    boundaries = prefixes.Boundaries(usable)
    metrics.PUBLIC_PREFIXES.set(len(boundaries.lengths))
    return boundaries
