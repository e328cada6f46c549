"""Envelopes: the JSON that a log collector or an API puts around records. They are known by their field names."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

MAX_NAME = 200  # characters of a field's dotted name; this also bounds the nesting that is looked at
Names = tuple[str, ...]
T = TypeVar("T")

# Elasticsearch, Datadog, Google Cloud, Splunk and OpenTelemetry keep the whole record under one of these.
_UNDER = r"(?:(?:_source|attributes|jsonPayload|result|data|fields)\.)*"
_PATTERNS = {
    "text": _UNDER
    + r"(?:log|@?message|line|textPayload|_raw|Log(?:Message|Entry)|body(?:\.stringValue)?|_?msg|content)",
    "items": r"(?:(?:data|result|hits)\.)?(?:results?|data|(?:log)?events|(?:log)?records|items|entries|hits|rows"
    r"|values?|streams|requests|(?:resource|scope)?logs)",
    "time": _UNDER + r"(?:@?timestamp|_?time|date|ts|__REALTIME_TIMESTAMP|TimeGenerated|timeUnixNano|tsNs)",
    "pid": r"_?pid",
    "piece": r"logtag|_p|CONTAINER_PARTIAL_MESSAGE|_partial",
    "namespace": r"(?:.*[._]|Pod)?namespace(?:_name|\.name)?",
    "pod": r"(?:.*[._])?pod(?:[._]?name)?",
    "host": r"(?:.*[._])?(?:host(?:\.?name)?|instance(?:_id)?|Computer)",
    "job": r"(?:labels|fields|stream)\.(?:job|app|service_name|unit)|_SYSTEMD_UNIT",
    "container": r"(?:.*[._])?container(?:[._]?name)?",
    "file": r"@?logStream(?:Name)?|(?:labels|fields|stream)\.filename|(?:.*\.)?log\.file\.(?:path|name)",
}
_ROLE = re.compile("|".join(f"(?P<{role}>{pattern})" for role, pattern in _PATTERNS.items()), re.IGNORECASE)
_TOTAL = re.compile(r"(?:\w+\.)?total(?:_?count|_?items|\.value)?", re.IGNORECASE)
_MORE = re.compile(r"(?:\w+\.)?has_?(?:more|next(?:_?page)?)", re.IGNORECASE)
_DOCKER_PIECE = 2**14  # bytes


class ByNames(dict[Names, T]):
    """Remembers a function of a record's field names, within a bound on memory. Most records share their names."""

    def __init__(self, function: Callable[[Names], T]) -> None:
        self._function, self._held = function, 0

    def __missing__(self, names: Names) -> T:
        if self._held > 10**7:
            self.clear()
            self._held = 0
        self._held += sum(map(len, names)) + 100 * len(names) + 2000  # roughly, in bytes
        self[names] = value = self._function(names)
        return value


def flatten(value: dict[str, Any], prefix: str = "", fields: dict[str, Any] | None = None) -> dict[str, Any]:
    """{"usage": {"tokens": 5}} as {"usage.tokens": 5}. Lists stay as they are."""
    fields = {} if fields is None else fields
    for key, item in value.items():
        if type(item) is not dict:
            fields[prefix + key] = item
        elif len(prefix) + len(key) < MAX_NAME:
            flatten(item, f"{prefix}{key}.", fields)
    return fields


@dataclass(frozen=True)
class Envelope:
    """Which of an object's fields hold the wrapped text or list, and which say where it came from."""

    roles: dict[str, list[str]]
    source_names: list[str]

    @classmethod
    def of(cls, names: Names) -> Envelope | None:
        """None if no field could hold a record."""
        roles: dict[str, list[str]] = {}
        for name in names:
            if len(name) <= MAX_NAME and (found := _ROLE.fullmatch(name)):
                roles.setdefault(str(found.lastgroup), []).append(name)
        if "source_type" in names and "file" in names:  # Vector's; a program's own `file` is its source code
            roles["file"] = ["file"]
        parts = ("namespace", "pod", "container") if "pod" in roles else ("host", "job", "container", "file")
        source_names = [min(roles[part], key=len) for part in parts if part in roles]
        return cls(roles, source_names) if "text" in roles or "items" in roles else None

    def source(self, fields: Mapping[str, Any]) -> str:
        return "/".join([str(fields[name])[:MAX_NAME] for name in self.source_names if fields[name]])

    def take_text(self, fields: dict[str, Any]) -> str | None:
        """Remove the wrapped text from the fields, and return it."""
        for name in self.roles.get("text", ()):
            text = fields[name]
            if name == "MESSAGE" and type(text) is list and all(type(n) is int and 0 <= n < 256 for n in text):
                text = bytes(text).decode(errors="backslashreplace")  # journald gives a line with colours as bytes
            if type(text) is str:
                del fields[name]
                return text
        return None

    def continues(self, fields: Mapping[str, Any], text: str) -> bool:
        """Whether the text is a piece of a line that the container runtime cut, and not the last one."""
        if "piece" in self.roles:
            return fields[self.roles["piece"][0]] in ("P", "true", True)
        if "stream" not in fields or text.endswith("\n") or len(text) > _DOCKER_PIECE:
            return False
        return len(text.encode(errors="replace")) > _DOCKER_PIECE - 4  # Docker marks a piece only by its size

    def take_items(self, fields: dict[str, Any]) -> Iterator[Any] | None:
        """Remove the wrapped list from the fields, and return its items. An empty list with nothing else is a page."""
        for name in self.roles.get("items", ()):
            items = fields[name]
            if type(items) is list and (type(items[0]) in (dict, list) if items else "text" not in self.roles):
                del fields[name]
                return map(_as_object, items)
        return None


def paging(fields: Mapping[str, Any]) -> tuple[int, bool | None]:
    """How many records a page says there are in all, or 0, and whether it says that another page follows."""
    totals = [value for name, value in fields.items() if type(value) is int and _TOTAL.fullmatch(name)]
    more = [value for name, value in fields.items() if type(value) is bool and _MORE.fullmatch(name)]
    return max(totals, default=0), more[0] if more else None


def _as_object(item: Any) -> Any:
    if type(item) is list and len(item) > 1 and type(item[0]) is type(item[1]) is str:  # Loki's API
        return {"timestamp": item[0], "line": item[1]}
    if type(item) is dict:  # OpenTelemetry
        for holder in (item, item.get("resource")):
            if type(holder) is dict and (attributes := _from_pairs(holder.get("attributes"), "key")):
                holder["attributes"] = attributes
    return _from_pairs(item, "field") or item  # CloudWatch Logs Insights


def _from_pairs(pairs: Any, key: str) -> dict[str, Any] | None:
    """[{key: "a", "value": 1}] as {"a": 1}. OpenTelemetry also wraps each value in the name of its type."""
    if type(pairs) is not list or not all(type(pair) is dict and key in pair and "value" in pair for pair in pairs):
        return None
    values = {str(pair[key]): pair["value"] for pair in pairs}
    return {name: next(iter(value.values()), None) if type(value) is dict else value for name, value in values.items()}
