"""Who a tool is to a gateway. An identity is the headers of one tenant, and a key is one such header."""

from __future__ import annotations

import argparse
import re
from collections.abc import Mapping, Sequence

from sglang_guard.inspect.endpoint import checked_key, read_keys
from sglang_guard.inspect.findings import BadInput

KEY_VARIABLES = ("PROBE_API_KEY", "PROBE_API_KEY_2")
HEADERS_VARIABLE = "PROBE_HEADERS"
VARIABLES = (*KEY_VARIABLES, HEADERS_VARIABLE)
HELP = f"Tenants' keys may be in {' and '.join(KEY_VARIABLES)}, and headers in {HEADERS_VARIABLE}, one a line."
_HEADER = re.compile(r"([\w.-]+):[ \t]*([!-~][ -~]*)", re.ASCII)
_FRAMING = ("content-length", "transfer-encoding")

Identity = Mapping[str, str]


def add_header_option(parser: argparse.ArgumentParser) -> None:
    text = "a header for both tenants; give a name twice for a value each"
    parser.add_argument("--header", metavar="'NAME: VALUE'", action="append", default=[], help=text)


def gather(
    keys: Sequence[str], key_files: Sequence[str], headers: Sequence[str], environ: Mapping[str, str]
) -> tuple[Identity, ...]:
    """One identity or two. What is given once goes to both; what is given twice goes to one each.

    No error repeats a key or a header, since any may be a credential.
    """
    values: dict[str, list[str]] = {}
    lines = filter(str.strip, environ.get(HEADERS_VARIABLE, "").splitlines())
    for source, given in (("--header", headers), (HEADERS_VARIABLE, lines)):
        for name, value in (_header(text, source) for text in given):
            values.setdefault(name, []).append(value)
    if any(len(given) > 2 for given in values.values()):
        raise BadInput("a header was given more than twice; there is one value for each of two identities")
    if bearers := [f"Bearer {key}" for key in _keys(keys, key_files, environ)]:
        if "authorization" in values:
            raise BadInput("a key is sent in the Authorization header; give the key or that header, not both")
        values["authorization"] = bearers
    first, second = ({name: given[place] for name, given in values.items()} for place in (0, -1))
    if first != second:
        return first, second
    if any(len(given) == 2 for given in values.values()):
        raise BadInput("the two keys or header values are the same; they must belong to different tenants")
    return (first,)


def _header(text: str, source: str) -> tuple[str, str]:
    if not (parts := _HEADER.fullmatch(text.strip())):
        raise BadInput(f"{source}: a header must look like 'NAME: VALUE', in printable ASCII")
    if (name := parts[1].lower()) in _FRAMING:
        raise BadInput(f"{source}: the tool sets {name} itself")
    return name, parts[2]


def _keys(flags: Sequence[str], files: Sequence[str], environ: Mapping[str, str]) -> list[str]:
    named = [checked_key(key, "--api-key") for key in flags]
    named += [checked_key(key, name) for name in files for key in read_keys(name)]
    if len(named) > 2:
        raise BadInput(f"{len(named)} keys were given, and there are two identities at most")
    inherited = [checked_key(environ[name], name) for name in KEY_VARIABLES if environ.get(name, "").strip()]
    return [*named, *(key for key in inherited if key not in named)][:2]
