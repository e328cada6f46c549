"""Who the probe is to the service. An identity is the headers of one tenant, and a key is one such header."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from sglang_guard import small_files
from sglang_guard.inspect.findings import BadInput

KEY_VARIABLES = ("PROBE_API_KEY", "PROBE_API_KEY_2")
HEADERS_VARIABLE = "PROBE_HEADERS"
VARIABLES = (*KEY_VARIABLES, HEADERS_VARIABLE)
_MAX_KEY_FILE = 64 << 10
_HEADER = re.compile(r"([\w.-]+):[ \t]*([!-~][ -~]*)", re.ASCII)
_FRAMING = ("content-length", "transfer-encoding")

Identity = Mapping[str, str]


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
        raise BadInput("a header was given more than twice; the probe takes one value for each of two identities")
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
        raise BadInput(f"{source}: the probe sets {name} itself")
    return name, parts[2]


def _keys(flags: Sequence[str], files: Sequence[str], environ: Mapping[str, str]) -> list[str]:
    named = [_key(key, "--api-key") for key in flags] + [key for name in files for key in _key_file(name)]
    if len(named) > 2:
        raise BadInput(f"{len(named)} keys were given; the probe takes two at most")
    inherited = [_key(environ[name], name) for name in KEY_VARIABLES if environ.get(name, "").strip()]
    return [*named, *(key for key in inherited if key not in named)][:2]


def _key(text: str, source: str) -> str:
    key = text.strip()
    if not re.fullmatch(r"[!-~]+", key):
        raise BadInput(f"{source}: a key must be one word of printable ASCII, without 'Bearer'")
    return key


def _key_file(name: str) -> list[str]:
    try:
        lines = small_files.to_text(small_files.read_bytes(name, _MAX_KEY_FILE)).splitlines()
    except ValueError as error:
        raise BadInput(f"{name}: {error}") from None
    keys = [_key(line, f"{name}, line {number}") for number, line in enumerate(lines, 1) if line.strip()]
    if not keys:
        raise BadInput(f"{name} holds no key")
    return keys
