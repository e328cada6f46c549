"""The guard of a tokenizer process, which is built once SGLang has loaded the tokenizer and the chat template."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import json

from xxhash import xxh3_64_hexdigest

from sglang_guard.config import Settings
from sglang_guard.engine import compat
from sglang_guard.engine.compat.protocols import TemplateManager, TokenizerManager
from sglang_guard.engine.frontends import drill_requests, relayed
from sglang_guard.engine.frontends.tokenizer import TokenizerGuard
from sglang_guard.engine.hooks import patching, run
from sglang_guard.engine.hooks.patching import Function, hook
from sglang_guard.engine.hooks.records import attach_guard
from sglang_guard.engine.tenants.aborts import OwnAborts
from sglang_guard.engine.tenants.tokenizer import Tenants
from sglang_guard.engine.upstream_fixes.logprobs import RefusedLogprobs

_SAMPLE_TEXT = "The quick brown fox, 12345 times:\n\tnaïve 世界  <b>"


class TokenizerStart:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    @hook(f"{compat.ENGINE}:TemplateManager.initialize_templates", called_in=compat.ENGINE)
    def initialize_templates(
        self,
        original: Function,
        templates: TemplateManager,
        tokenizer_manager: TokenizerManager,
        *args: object,
        **kwargs: object,
    ) -> object:
        """Put this tokenizer's protections into effect, and report them."""
        result = original(templates, tokenizer_manager, *args, **kwargs)
        settings, report = self._settings, run.Report(kind="tokenizer", traits=_traits(tokenizer_manager, templates))
        report.truncates = bool(tokenizer_manager.allow_auto_truncate)
        guard = TokenizerGuard(
            settings, tokenizer_manager, Tenants(settings, tokenizer_manager, templates, report), report
        )
        attach_guard(tokenizer_manager, guard)
        report.hooks = patching.confirm(patching.attach(self, guard, OwnAborts(settings), RefusedLogprobs()))
        if run.current().tokenizers > 1 and run.current().launcher == report.pid:
            return result  # an Engine's own tokenizer must not stand in for one of the workers that take the requests
        if run.current().status_port:
            relayed.listen(guard.intake.send, report, asyncio.get_event_loop().call_soon_threadsafe)
            generate = functools.partial(drill_requests.through_tokenizer, tokenizer_manager)
            drill_requests.listen(generate, asyncio.get_event_loop())
        run.publish(report)
        return result


def _traits(manager: TokenizerManager, templates: TemplateManager) -> dict[str, int | str]:
    """What decides how a request turns into tokens. Used to explain a refusal, never to cause one."""

    def digest(*values: object) -> str:
        return xxh3_64_hexdigest(json.dumps(values, sort_keys=True, default=str).encode())

    traits: dict[str, int | str] = {"context length": manager.model_config.context_len}
    tokenizer = manager.tokenizer
    with contextlib.suppress(Exception):  # there may be no tokenizer, or one of a model's own making
        traits["chat template"] = digest(templates.chat_template_name, tokenizer.chat_template)
    with contextlib.suppress(Exception):
        traits["tokenizer"] = digest(tokenizer.get_vocab(), tokenizer.encode(_SAMPLE_TEXT))
    return traits
