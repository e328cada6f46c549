"""The lines that SGLang and the guard log while a worker starts, and what each of them says."""

from __future__ import annotations

import ast
import contextlib
import enum
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from sglang_guard.inspect.files import parse_json
from sglang_guard.inspect.records import MAX_PREFIX, STAMP
from sglang_guard.inspect.worker import ARGUMENTS, BEFORE_OLDEST

_MAX_LINE = 2**20  # characters that are looked at; the arguments take about 25,000

# SGLang does not log its version. Each release has an argument that none before it has, and its own number of them.
RELEASES = {
    "1.0.1": ("hicache_storage_key_scheme", 599),
    "0.5.23": ("enable_http_worker_reuseport", 543),
    "0.5.22": ("disaggregation_decode_allocation_policy", 533),
    "0.5.21": ("disaggregation_enable_kv_checksum", 516),
    "0.5.20": ("enable_unified_cache_external_linker", 497),
    "0.5.19": ("hicache_host_memory_mode", 487),
    "0.5.18": ("disaggregation_decode_retraction_backup", 471),
}


class Kind(enum.Enum):
    """Each value is the pattern with which such a message begins."""

    # The first match in a line decides, so that a logged prompt cannot pass for one of the others.
    REQUEST = r'(?:Receive|Receive OpenAI|Finish): obj=|"event": "request\.|sglang_guard refusal '
    ARGUMENTS = r"server_args=(?=ServerArgs\(|\{)"
    POOL = r"max_total_num_tokens=(?P<tokens>\d{1,15}), (?:\w+=[^,]*, ){1,20}?context_len=(?P<context>\d{1,15})\b"
    WINDOW = r"Use sliding window memory pool\. full_layer_tokens=\d+, swa_layer_tokens=(?P<window>\d{1,15})\b"
    ACTIVE = r"sglang-guard (?P<version>\S{1,80}) is active: "
    PROTECTIONS = r"sglang-guard protections: "
    UNTESTED = r"sglang-guard: SGLang (?P<build>\S{1,80}) is not a tested release"
    REFUSAL = r"(?<![\"'])(?<!Error: )sglang-guard: "
    SERVING = r"(?:INFO: +)?Uvicorn running on |The server is fired up|Successfully registered LLM"


@dataclass(frozen=True)
class Arguments:
    values: dict[str, Any]  # of those that the checks read
    release: str  # empty if they do not show it
    exact: bool  # they are as many as that release has


class Line(NamedTuple):
    name: str = ""  # what stands before a time stamp that the reader of records does not know
    stamped: bool = False
    kind: Kind | None = None
    says: Any = None
    ranks: str | None = None  # such as "DP1 TP0"; None if the format leaves them out


_MESSAGE = re.compile("|".join(f"(?P<{kind.name}>{kind.value})" for kind in Kind))
# Each start-up message has one of these, which are far quicker to search for.
_HINT = re.compile("server_args=|max_total_num_tokens=|Use sliding|sglang-guard|Uvicorn|fired up|registered LLM")
# Dynamo writes SGLang's messages in its own format: 2026-09-01T10:00:00.1Z  INFO scheduler.init_model_worker: ...
_DYNAMO = re.compile(r"\d{4}-\d\d-\d\dT[\d:.+Z-]{8,30} +[A-Z]{4,5} (?P<module>\w+)[\w.:<>]*: ")
_END_OF_NAME = re.compile(r"\[?(?:\d{4}-\d\d-|\d\d:\d\d|\b(?:INFO|WARNING)\b)")
_ACTIVE = re.compile(
    r"mode=\w+ role=(\w+) schedulers=\d+ pool=(\d{1,15}) context=(\d{1,15}) input_limit=(-?\d{1,15}) settings=(.*)"
)
# A string may lack its closing quote. Otherwise each quote after it would start a search to the end of the line.
_SYNTAX = re.compile(r"""'[^'\\]*(?:\\.[^'\\]*)*'?|"[^"\\]*(?:\\.[^"\\]*)*"?|[\[\](){},]""")
_ITEM = re.compile(r"\s*'?(\w+)'?[=:] ?(.*)", re.DOTALL)


def read(text: str) -> Line:
    name = ""
    if stamp := STAMP.search(text, 0, MAX_PREFIX):
        message = _MESSAGE.match(text, stamp.end(), _MAX_LINE)
    elif dynamo := _DYNAMO.search(text, 0, MAX_PREFIX):
        stamp, name = dynamo, _name(text[: dynamo.start()])
        if dynamo["module"] == "register":  # Dynamo registers a worker once its engine is ready
            return Line(name, True, Kind.SERVING)
        message = _MESSAGE.match(text, dynamo.end(), _MAX_LINE)
    elif message := _HINT.search(text, 0, MAX_PREFIX) and _MESSAGE.search(text, 0, MAX_PREFIX):
        name = _name(text[: message.start()])
    kind = Kind[str(message.lastgroup)] if message else None
    # The message that ends a launch has no time stamp. With one, it is a warning.
    if not message or kind is Kind.REQUEST or (kind is Kind.REFUSAL and stamp):
        return Line(name if stamp else "", bool(stamp))
    ranks = re.sub(r" PID\d+", "", stamp[2]) if stamp and stamp.re is STAMP else None
    return Line(name, bool(stamp), kind, _says(kind, message, text[message.end() : _MAX_LINE].rstrip()), ranks)


def _name(prefix: str) -> str:
    return " ".join(_END_OF_NAME.split(prefix)[0].split()).strip(" :|,")


def _says(kind: Kind | None, message: re.Match[str], rest: str) -> Any:
    match kind:
        case Kind.ARGUMENTS:
            return _arguments(rest)
        case Kind.POOL:
            return int(message["tokens"]), int(message["context"])
        case Kind.WINDOW:
            return int(message["window"])
        case Kind.ACTIVE:
            return _status(message["version"], rest)
        case Kind.PROTECTIONS:
            return parse_json(rest)
        case Kind.UNTESTED:
            return message["build"]
        case Kind.REFUSAL:
            return rest[:300]
    return None


def _status(version: str, text: str) -> dict[str, Any]:
    """The line's facts, named as in /guard/status. A line that was cut gives only the version."""
    if not (facts := _ACTIVE.match(text)) or not isinstance(settings := parse_json(facts[5]), dict):
        return {"version": version}
    sizes = dict(zip(("pool_tokens", "context_tokens", "input_limit_tokens"), facts.group(2, 3, 4), strict=True))
    return {"version": version, "role": facts[1], "settings": settings, "format": None, **sizes}


def _arguments(text: str) -> Arguments:
    texts, whole = _split(text.removeprefix("ServerArgs")[1:])
    values = {}
    for name in texts.keys() & ARGUMENTS.keys():
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            values[name] = ast.literal_eval(texts[name][:1000])
    for release, (marker, count) in RELEASES.items():
        if whole and marker in texts:
            return Arguments(values, release, sum(not name.startswith("_") for name in texts) == count)
    # From 0.5.19 on the arguments are a dict.
    return Arguments(values, BEFORE_OLDEST if whole and text.startswith("ServerArgs") else "", True)


def _split(text: str) -> tuple[dict[str, str], bool]:
    """The text of each value in a dict's or dataclass's repr, and whether that ended. Not all values are literals."""
    values, depth, begin = {}, 0, 0
    for token in _SYNTAX.finditer(text):
        depth += (token[0] in "[({") - (token[0] in "])}")
        if depth < 0 or (depth == 0 and token[0] == ","):
            if item := _ITEM.match(text, begin, token.start()):
                values[item[1]] = item[2]
            begin = token.end()
        if depth < 0:
            return values, True
    return values, False
