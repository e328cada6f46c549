"""The `sglang-guard` command."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

from sglang_guard import __version__
from sglang_guard.inspect.findings import BadInput, printable

# Each module has main(argv), and is imported only when its command runs.
_COMMANDS = {
    "serve": ("launch", "run a guarded server; takes every SGLang flag"),
    "audit": ("inspect.audit", "check workers, a router or start-up logs for the known weaknesses"),
    "probe": ("inspect.probe", "test a service that you run, through its OpenAI-compatible API"),
    "exposure": ("inspect.exposure", "list past requests that were too long for a pool and were not refused"),
}


def main(argv: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="sglang-guard", description="A safety layer for SGLang.")
    parser.add_argument("--version", action="version", version=f"sglang-guard {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, (module, text) in _COMMANDS.items():
        commands.add_parser(name, help=text).set_defaults(module=module)
    # Only the command is parsed here: what follows it belongs to the command, --help included.
    command = importlib.import_module(f"sglang_guard.{parser.parse_args(arguments[:1]).module}")
    try:
        code = command.main(arguments[1:])
    except BadInput as error:
        print(f"sglang-guard {arguments[0]}: {printable(error)}", file=sys.stderr)
        code = 2
    if code:
        raise SystemExit(code)


if __name__ == "__main__":
    main()
