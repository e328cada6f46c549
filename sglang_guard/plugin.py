"""The `sglang.srt.plugins` entry point, for stacks that own the launcher. Importing it loads nothing else."""

import os

_NAME = "sglang_guard"


def register() -> None:
    """Guard this process if SGLANG_GUARD_ENABLE is on.

    SGLang logs a plugin's Exception and serves anyway, so every failure leaves as SystemExit.
    """
    if not os.environ.get("SGLANG_GUARD_ENABLE"):
        return
    try:
        from sglang_guard import config

        if config.plugin_enabled(os.environ):
            from sglang_guard.engine.processes import activation

            if not activation.resume():
                environ = dict(os.environ)
                activation.begin(config.load([], environ)[0], lambda: config.load([], environ, again=True)[0])
    except Exception as error:
        raise SystemExit(f"sglang-guard: {error}") from error


def _stay_listed() -> None:
    """Keep the allow-list SGLANG_PLUGINS from silently overruling SGLANG_GUARD_ENABLE.

    sglang_guard.pth calls this when Python starts with both variables set: a plugin that is left out has no later
    chance. Other packages may not be importable yet, so reading the switch is left to register().
    """
    listed = [name.strip() for name in os.environ["SGLANG_PLUGINS"].split(",")]
    if os.environ["SGLANG_PLUGINS"] and _NAME not in listed:
        os.environ["SGLANG_PLUGINS"] += f",{_NAME}"
