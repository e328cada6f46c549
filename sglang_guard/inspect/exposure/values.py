"""Token counts, statuses and other cells, as gateways and spreadsheets spell them."""

from __future__ import annotations

import enum
import functools
import json
import math
import re
import unicodedata

MAX_COUNT = 10**12
MAX_TEXT = 256  # characters shown
BLANKS = frozenset(
    {"", "-", "--", "\u2013", "\u2014", "null", "none", "nil", "nan", "n/a", "na", "#n/a", "\\n", "<na>"}
)

_GROUPED = re.compile(r"[1-9]\d{0,2}(?:([,.' \u2019\u00a0\u202f\u2009_])(?:\d{2,3}\1)*\d{3})(?:(?!\1)[.,]0+)?")
_WHOLE = re.compile(r"(\d{1,13})(?:[.,]0+)?")
_SCIENTIFIC = re.compile(r"\d(?:[.,]\d{1,18})?e\+?\d{1,2}")
_POINT_AND_ZEROS = re.compile(r"[1-9]\d{0,2}\.000")


class Outcome(str, enum.Enum):
    ANSWERED = "answered"
    CUT_SHORT = "cut short"  # it ended badly, but its client may have had output
    UNKNOWN = "unknown"
    PLACEHOLDER = "placeholder"  # prefill's record of a prompt that it may have replaced or cut
    REFUSED = "refused"  # or failed without output


_WORDS = {
    **dict.fromkeys(("ok", "success", "successful", "succeeded", "completed", "complete", "done"), Outcome.ANSWERED),
    **dict.fromkeys(("stop", "length", "tool_calls", "end_turn", "max_tokens", "answered"), Outcome.ANSWERED),
    **dict.fromkeys(("true", "yes", "1"), Outcome.ANSWERED),
    **dict.fromkeys(("error", "errored", "failure", "failed", "fail", "refused", "rejected"), Outcome.REFUSED),
    **dict.fromkeys(("denied", "blocked", "bad request", "false", "no"), Outcome.REFUSED),
    **dict.fromkeys(("abort", "aborted", "cancelled", "canceled", "disconnected", "timeout"), Outcome.CUT_SHORT),
}


def count(value: object) -> int | None:
    """None for a blank. ValueError for anything but a whole number."""
    if type(value) is str:
        if 4 < len(value) < 8 and value[-4] in ",. '\u00a0\u202f" and value > "1":
            digits = value[:-4] + value[-3:]
            if digits.isdigit():
                return int(digits)  # the usual grouped count, on every row of a large file
        return _spelled(value[:64])
    if type(value) is int and 0 <= value <= MAX_COUNT:
        return value
    if value is None or isinstance(value, list | dict):
        if value:
            raise ValueError
        return None
    if isinstance(value, float) and math.isfinite(value):  # pandas writes whole numbers so, and NaN for none
        return _spelled(f"{value:f}"[:64])
    return _spelled(str(value)[:64])


@functools.lru_cache(2**16)
def _spelled(text: str) -> int | None:
    text = text.strip().lower().removesuffix("tokens").strip("'\"=+ \u200b\ufeff")
    if text in BLANKS:
        return None
    if grouped := _GROUPED.fullmatch(text):
        number = int(re.split(r"\D", text.replace(grouped[1], ""))[0])
    elif whole := _WHOLE.fullmatch(text):
        number = int(whole[1])
    elif _SCIENTIFIC.fullmatch(text) and (real := float(text.replace(",", "."))).is_integer():
        number = int(real)
    else:
        raise ValueError
    if number > MAX_COUNT:
        raise ValueError
    return number


def decimal_reading(value: object) -> float:
    """700.000 is read as seven hundred thousand, and could be 700. Infinite for a count that reads one way."""
    return float(value) if isinstance(value, str) and _POINT_AND_ZEROS.fullmatch(value.strip()) else math.inf


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and value[:64].strip().lower() in BLANKS)


def as_text(value: object) -> str | None:
    """An id or a kept value, as the list shows it."""
    if value is None:
        return None
    text = value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return (text if len(text) <= MAX_TEXT else f"{text[:MAX_TEXT]}...").encode(
        errors="backslashreplace"
    ).decode() or None


def comparable(value: object) -> str:
    """For --where. Letter case and the coding of accents do not count, 2.0 is 2, and every blank is the same."""
    text = unicodedata.normalize("NFC", str(value).strip().casefold())
    return "" if text in BLANKS else text[:-2] if text.endswith(".0") and text[:-2].isdigit() else text


def outcome(status: object, output: object) -> Outcome:
    """What the client got. A status may be an HTTP code or a word; `output` counts the tokens sent."""
    said = _said(str(status)[:40])
    if said is Outcome.ANSWERED:
        return said
    try:
        tokens = count(output)
    except ValueError:
        tokens = None
    if tokens:
        return Outcome.ANSWERED if said is Outcome.UNKNOWN else Outcome.CUT_SHORT
    return Outcome.REFUSED if said is Outcome.CUT_SHORT and tokens == 0 else said


@functools.lru_cache(2**10)
def _said(status: str) -> Outcome:
    status = status.lower().strip().strip("'\"= ")
    if code := re.match(r"(?:http\S* )?([2-5])(\d\d|xx)(?!\d)", status):
        if code[0].endswith("499"):  # the client hung up
            return Outcome.CUT_SHORT
        return Outcome.ANSWERED if code[1] == "2" else Outcome.REFUSED
    return _WORDS.get(status, Outcome.UNKNOWN)
