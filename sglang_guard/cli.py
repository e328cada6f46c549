"""The `sglang-guard` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from sglang_guard import __version__, launch


def main(argv: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="sglang-guard", description="A safety layer for SGLang.")
    parser.add_argument("--version", action="version", version=f"sglang-guard {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    commands.add_parser("serve", help="run a guarded server; takes every SGLang flag").set_defaults(run=launch.main)
    # Only the command is parsed here: what follows it belongs to the command, --help included.
    parser.parse_args(arguments[:1]).run(arguments[1:])
