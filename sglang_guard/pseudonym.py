"""`sglang-guard pseudonym`: the name under which a tenant appears in the log's refusals."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from sglang_guard import small_files
from sglang_guard.config import Settings
from sglang_guard.engine.hooks.patching import StartupRefused
from sglang_guard.engine.tenants import setup
from sglang_guard.inspect.findings import BadInput

_MAX_INPUT_BYTES = setup.MAX_FILE_BYTES


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="sglang-guard pseudonym",
        description="Read tenants from standard input, one a line, and print each one's pseudonym on the same line. "
        "A tenant is a bearer credential, or the header's or cache_salt's value without its signature.",
    )
    parser.add_argument("--secret-file", required=True, metavar="FILE", help="the workers' --guard-tenant-secret-file")
    parser.add_argument("--groups-file", default="", metavar="FILE", help="their --guard-tenant-groups-file, if any")
    parser.add_argument("--find", metavar="PSEUDONYM", help="print only the numbers of the lines with this pseudonym")
    args = parser.parse_args(argv)
    try:
        files = {"tenant_secret_file": args.secret_file, "tenant_groups_file": args.groups_file}
        found = setup.load(Settings(tenant_source="cache-salt", **files))
        if len(data := sys.stdin.buffer.read(_MAX_INPUT_BYTES + 1)) > _MAX_INPUT_BYTES:
            raise ValueError(f"larger than the limit of {_MAX_INPUT_BYTES >> 20} MiB")
        lines = small_files.to_text(data).removesuffix("\n").split("\n")
    except StartupRefused as refusal:
        raise BadInput(refusal.reason.replace("--guard-tenant-", "--")) from None
    except ValueError as error:
        raise BadInput(f"standard input: {error}") from None
    pseudonyms = [found.secret.pseudonym(found.identifier.tenant([line])) or "" for line in lines]
    if not any(pseudonyms):
        raise BadInput("standard input names no tenant")
    if args.find is None:
        print(*pseudonyms, sep="\n")
        return 0
    wanted = args.find.strip().lower()
    numbers = [number for number, pseudonym in enumerate(pseudonyms, 1) if pseudonym and pseudonym == wanted]
    print("\n".join(map(str, numbers)) or "No line has this pseudonym.", file=sys.stdout if numbers else sys.stderr)
    return 0 if numbers else 1
