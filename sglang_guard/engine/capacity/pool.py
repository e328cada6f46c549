"""The pool check: a worker does not start if its pool cannot hold the context that it advertises."""

from __future__ import annotations

from sglang_guard.config import Settings
from sglang_guard.engine.hooks import run
from sglang_guard.engine.hooks.patching import StartupRefused
from sglang_guard.policy.capacity import explain_shortfall


def check(settings: Settings) -> None:
    limits = run.limits()
    if limits.short and settings.enforces("pool"):
        shortfall = explain_shortfall(limits)
        if limits.input_limit < 1:
            raise StartupRefused(shortfall)
        if settings.pool == "fail":
            raise StartupRefused(
                f"{shortfall}\n        or  --guard-pool clamp, to serve prompts of up to {limits.input_limit} tokens"
            )
