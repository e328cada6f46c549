"""The `sglang-guard` command."""

from __future__ import annotations

import argparse
import importlib
import sys
import traceback
from collections.abc import Sequence

from sglang_guard import __version__
from sglang_guard.inspect.findings import EXIT_CODES, BadInput, printable

# Each module has main(argv), and is imported only when its command runs.
_COMMANDS = {
    "serve": ("launch", "run a guarded server, with SGLang's flags and the guard's"),
    "audit": ("inspect.audit", "check workers, a router or start-up logs for the known weaknesses"),
    "drill": ("inspect.drill", "show on a live fleet that the guard serves honest hand-offs and refuses faulty ones"),
    "probe": ("inspect.probe", "test a service that you run, through its OpenAI-compatible API"),
    "exposure": ("inspect.exposure", "list past requests that were too long for a pool and were not refused"),
    "pseudonym": ("pseudonym", "print the name under which a tenant appears in the log's refusals"),
}


def _run_tool(name: str, module: str, arguments: Sequence[str]) -> int:
    """Python would end a crash with 1, which for these tools means a finding."""
    try:
        return int(importlib.import_module(module).main(arguments))
    except BadInput as error:
        message, code = printable(error), 2
    except MemoryError:
        message, code = "out of memory; split the input, or allow more memory", 2
    except Exception as error:
        traceback.print_tb(error.__traceback__)
        # The error's own text may quote a customer's content. A missing package's cannot.
        cause = f"{type(error).__name__}: {error}" if isinstance(error, ImportError) else type(error).__name__
        message, code = f"internal error ({cause}); the result is inconclusive", EXIT_CODES["inconclusive"]
    print(f"sglang-guard {name}: {message}", file=sys.stderr)
    return code


def main(argv: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="sglang-guard", description="A safety layer for SGLang.")
    parser.add_argument("--version", action="version", version=f"sglang-guard {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, (module, text) in _COMMANDS.items():
        commands.add_parser(name, help=text).set_defaults(module=module)
    # Only the command is parsed here: what follows it belongs to the command, --help included.
    module = f"sglang_guard.{parser.parse_args(arguments[:1]).module}"
    if arguments[0] == "serve":  # a server ends as SGLang's would
        code = importlib.import_module(module).main(arguments[1:])
    else:
        code = _run_tool(arguments[0], module, arguments[1:])
    if code:
        raise SystemExit(code)


if __name__ == "__main__":
    main()
