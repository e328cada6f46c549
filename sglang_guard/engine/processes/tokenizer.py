"""The guard of a tokenizer process, which is built once SGLang has loaded the tokenizer and the chat template."""

from __future__ import annotations

import asyncio
import contextlib
import json
from typing import Any

from xxhash import xxh3_64_hexdigest

from sglang_guard.config import Settings
from sglang_guard.engine import compat
from sglang_guard.engine.compat.protocols import TemplateManager, TokenizerManager
from sglang_guard.engine.frontends.tokenizer import TokenizerAdmission
from sglang_guard.engine.hooks import commands, patching, run
from sglang_guard.engine.hooks.patching import Function, hook
from sglang_guard.engine.hooks.records import attach_guard
from sglang_guard.engine.peer_abort.tokenizer import TokenizerAborts
from sglang_guard.engine.tenants.tokenizer import TokenizerTenants

_SAMPLE_TEXT = "The quick brown fox, 12345 times:\n\tnaïve 世界  <b>"


class TokenizerGuard:
    def __init__(self, settings: Settings, manager: TokenizerManager, templates: TemplateManager) -> None:
        self.report = run.Report(kind="tokenizer", truncates=bool(manager.allow_auto_truncate))
        self.report.traits = _traits(manager, templates)
        self.tenants = TokenizerTenants(settings, manager, templates, self.report)
        self.aborts = TokenizerAborts(settings, manager, self.report.traits)
        admission = TokenizerAdmission(settings, manager, self.aborts, self.tenants)
        self.protections: list[object] = [self.aborts, admission, self.tenants]


class TokenizerStart:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        patching.install(TokenizerAborts, TokenizerAdmission, TokenizerTenants)

    @hook(f"{compat.ENGINE}:TemplateManager.initialize_templates", called_in=compat.ENGINE)
    def initialize_templates(
        self,
        original: Function,
        templates: TemplateManager,
        tokenizer_manager: TokenizerManager,
        *args: Any,
        **kwargs: Any,
    ) -> object:
        """Put this tokenizer's protections into effect, and report them."""
        result = original(templates, tokenizer_manager, *args, **kwargs)
        guard = TokenizerGuard(self._settings, tokenizer_manager, templates)
        attach_guard(tokenizer_manager, guard)
        guard.report.hooks = patching.confirm(patching.attach(self, *guard.protections))
        if run.current().tokenizers > 1 and run.current().launcher == guard.report.pid:
            return result  # an Engine's own tokenizer must not stand in for one of the workers that take the requests
        if run.current().status_port:
            commands.take_relayed(guard.aborts.send, asyncio.get_event_loop(), guard.report)
        run.publish(guard.report)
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
