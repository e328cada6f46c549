"""What the two legs tell each other outside the hand-off: limits, and refusals by room."""

from __future__ import annotations

import re
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from sglang_guard.policy.refusal import MESSAGES
from sglang_guard.policy.table import BoundedTable, Clock

LIFETIME_S = 30.0
MAX_ROOMS = 256  # in one notice
_MAX_NOTICES = 4096
_MAX_EARLY_ROOMS = 16384

_LENGTH_ERROR = re.compile(
    r"Input length \(\d+ tokens\) exceeds|The input \(\d+ tokens\) is longer|Requested token count exceeds"
    r"|Multimodal prompt is too long|Request prompt exceeds the KV memory budget"
)
# The sentences of which the releases make their length errors. Gateways match on them. Each # is a number.
_LENGTH_SENTENCES = (
    "Input length (# tokens) exceeds the maximum allowed length (# tokens).",
    "The input (# tokens) is longer than the model's context length (# tokens).",
    "Requested token count exceeds the model's maximum context length of # tokens.",
    "Requested token count exceeds the model's maximum context length.",
    "Requested token count exceeds the sliding window's pool. Ask for at most # new tokens.",
    "Multimodal prompt is too long after expanding multimodal tokens.",
    "Request prompt exceeds the KV memory budget: input_len=#.",
    "After expanding len(req.origin_input_ids_unpadded)=# => # >= #.",
    "This model's maximum context length is # tokens on this server.",
    "You requested a total of # tokens: # tokens from the input messages and # tokens for the completion.",
    "Please reduce the number of tokens in the input messages or the completion to fit within the limit.",
    "Use a shorter input or enable --allow-auto-truncate.",
    "Use a shorter input.",
)
_LENGTH_SENTENCE = "|".join(re.escape(each).replace(r"\#", "[0-9]{1,20}") for each in _LENGTH_SENTENCES)
_LENGTH_TEXT = re.compile(f"(?: ?(?:{_LENGTH_SENTENCE})){{0,5}}")


def is_length_error(message: str) -> bool:
    return _LENGTH_ERROR.match(message) is not None


def fixed_part(message: str) -> str:
    """As much of a message as may cross to the other leg. Other words may quote a request, or be a stranger's."""
    known = _LENGTH_TEXT.match(message)
    return message if message in MESSAGES else known[0] if known else ""


def is_room(value: object) -> bool:
    """Zero means "not written yet" in the metadata row, and SGLang cannot store more than 63 bits there."""
    return type(value) is int and 0 < value < 2**63


@dataclass(frozen=True)
class Notice:
    """One leg ended a request before its hand-off."""

    leg: str
    rooms: tuple[int, ...]
    status: int
    message: str = ""  # empty unless it is known to hold nothing of the request

    @classmethod
    def parse(cls, data: Any) -> Notice:
        try:
            notice = cls(data["leg"], tuple(data["rooms"]), data["status"], data["message"])
        except (KeyError, TypeError) as error:
            raise ValueError("a notice needs leg, rooms, status and message") from error
        if not (
            notice.leg in ("prefill", "decode")
            and len(notice.rooms) <= MAX_ROOMS
            and all(map(is_room, notice.rooms))
            and notice.status in (400, 500, 503)
            and isinstance(notice.message, str)
        ):
            raise ValueError("a notice has a value out of range")
        return replace(notice, message=fixed_part(notice.message))

    @property
    def text(self) -> str:
        verb = "refused" if self.status == 400 else "failed"
        return self.message or f"The {self.leg} worker {verb} this request; its log gives the reason."


def notices(leg: str, rooms: list[int], status: int, message: str) -> list[Notice]:
    """Routers turn every 4xx but 400 and 404 into a 500, so a client's fault travels as 400."""
    status = 400 if status < 500 else 503 if status == 503 else 500
    text = fixed_part(message)
    return [Notice(leg, tuple(rooms[i : i + MAX_ROOMS]), status, text) for i in range(0, len(rooms), MAX_ROOMS)]


class NoticeLog:
    """The recent notices of one prefill worker and its decodes, numbered so that each follower gets each once."""

    def __init__(self, clock: Clock = time.monotonic) -> None:
        self.boot = secrets.token_hex(8)  # tells a follower that the numbers have started again
        self.last = 0
        self._notices: BoundedTable[int, Notice] = BoundedTable(_MAX_NOTICES, LIFETIME_S, clock)

    def post(self, notice: Notice) -> None:
        self.last += 1
        self._notices.put(self.last, notice)

    def after(self, number: int) -> list[Notice]:
        numbers = range(max(number, self.last - _MAX_NOTICES, 0) + 1, self.last + 1)
        return [notice for notice in map(self._notices.get, numbers) if notice is not None]


class Inbox:
    """Hands the other leg's notices to the requests that they end, whichever of the two arrives first."""

    def __init__(self, leg: str, clock: Clock = time.monotonic) -> None:
        self._leg = leg
        self._listeners: dict[int, Callable[[Notice], None]] = {}  # by room
        self._early: BoundedTable[int, Notice] = BoundedTable(_MAX_EARLY_ROOMS, LIFETIME_S, clock)

    def in_use(self, room: int) -> bool:
        return room in self._listeners

    def listen(self, room: int, hear: Callable[[Notice], None]) -> None:
        self._listeners[room] = hear
        if (notice := self._early.pop(room)) is not None:
            hear(notice)

    def stop_listening(self, room: int) -> None:
        self._listeners.pop(room, None)

    def deliver(self, notice: Notice) -> None:
        for room in notice.rooms if notice.leg != self._leg else ():
            if room in self._listeners:
                self._listeners[room](notice)
            else:
                self._early.put(room, notice)


def differences(prefill: Mapping[str, object], decode: Mapping[str, object]) -> str:
    """A sentence that names the traits in which the legs differ, or nothing. Of prefill's, it shows only numbers."""
    names = [
        f"{name} ({prefill[name]} and {value})" if type(value) is type(prefill[name]) is int else name
        for name, value in decode.items()
        if prefill.get(name, value) != value
    ]
    return f"Prefill and decode differ in: {', '.join(names)}." if names else ""
