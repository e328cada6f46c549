"""`python -m sglang_guard.launch`: SGLang's own launcher, run with the guard in place."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import os
import runpy
import signal
import sys
import warnings
from collections.abc import Sequence

from sglang_guard import config
from sglang_guard.engine.processes import activation


def launch_server_arguments(arguments: Sequence[str]) -> list[str]:
    """Take what `sglang serve` takes too. That command itself could start a diffusion server, which has no guard."""
    parser = argparse.ArgumentParser("sglang-guard serve", add_help=False, allow_abbrev=False)
    parser.add_argument("--model-type", choices=("auto", "llm"))
    rest = parser.parse_known_args(arguments)[1]
    return ["--model-path", *rest] if rest and not rest[0].startswith("-") else rest


def main(argv: Sequence[str] | None = None) -> None:
    try:
        read = functools.partial(config.load, list(sys.argv[1:] if argv is None else argv), dict(os.environ))
        settings, rest = read()
    except config.SettingsError as error:
        print(f"sglang-guard: {error}", file=sys.stderr)
        raise SystemExit(2) from None
    if os.getpid() == 1:  # Linux drops a signal for which a container's first process has no handler yet
        signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    wants_help = "--help" in rest or "-h" in rest
    try:
        if importlib.util.find_spec("sglang") is None:
            raise SystemExit(
                "sglang-guard: SGLang is not installed here. Install the guard into SGLang's environment, "
                "or with its 'engine' extra."
            )
        activation.begin(settings, lambda: read(again=True)[0])
        sys.argv[1:] = launch_server_arguments(rest)
        # That advice would send the operator to an unguarded command.
        warnings.filterwarnings("ignore", message="'python -m sglang.launch_server' is still supported")
        runpy.run_module("sglang.launch_server", run_name="__main__", alter_sys=True)
    finally:
        if wants_help:
            print(f"\n{config.help_text()}")


if __name__ == "__main__":
    main()
