"""Times in their usual spellings, as seconds since 1970."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone, tzinfo

from dateutil import parser, tz

from sglang_guard.inspect.findings import BadInput

CLOCK_ONLY = re.compile(r"\s*\d{1,2}:\d\d(:\d\d([.,]\d+)?)?\s*([ap]\.?m\.?)?\s*(z|utc|[+-][\d:]+)?\s*", re.IGNORECASE)
_NUMBER = re.compile(r"\d+(?:[.,]\d+)?|\d\.\d{9,}e\+?\d+|\d{1,3}(?:([,. ])\d{3})(?:\1\d{3}){2,}", re.IGNORECASE)
_DAY_AND_MONTH = re.compile(r"(?<![\d/.:-])(\d\d?)([/.-]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?![\d/.-])")
# What dateutil stumbles on. It would also read GMT+2 the POSIX way, as two hours behind.
_NOISE = re.compile(r"\([^)]*\)|\[\w+/\w+\]|[\[\]@'\"=\u65e5]|(?<=/\d{4}):|(?:GMT|UTC)(?= ?[+-]\d)", re.IGNORECASE)
_NAME_AFTER_OFFSET = re.compile(r"(?<= [+-]\d{4}) [A-Z]+$")  # as Go prints it
_ZONES = {"UTC": 0, "GMT": 0, "Z": 0, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9, "KST": 9, "SGT": 8}
_ZONES |= {"EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
_NO_YEAR = datetime(4, 1, 1)
_EPOCH, _SPREADSHEET_EPOCH = datetime(1970, 1, 1), datetime(1899, 12, 30)
_PLAUSIBLE = 1.577e9, 2.209e9  # the years 2020 to 2039; a number outside them counts from some other start


def zone(name: str) -> tzinfo:
    if offset := re.fullmatch(r"(?:UTC|GMT)?([+-])([01]?\d)(?::?([0-5]\d))?", name, re.IGNORECASE):
        return timezone(int(f"{offset[1]}1") * timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0)))
    if name.upper() == "UTC":
        return timezone.utc
    found: tzinfo | None = tz.gettz(name) if re.fullmatch(r"[A-Za-z][\w/+-]*", name) else None
    if found is None:
        raise BadInput(f"unknown time zone {name[:80]!r}; give a name such as Europe/Berlin, or an offset as UTC+2")
    return found


def spelled(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec="seconds").replace("+00:00", "Z")


@dataclass
class Clock:
    """Reads one file's times, and learns from them whether the day or the month comes first."""

    zone: tzinfo | None  # of times that name none; UTC if None
    order: str | None  # dmy or mdy, if the user has said
    seen: set[str] = field(default_factory=set)  # the orders that its dates have shown
    serials: set[bool] = field(default_factory=set)  # for times read as a spreadsheet's days: did they have a fraction?
    stray: bool = False  # some number was no date

    @property
    def day_first(self) -> bool:
        return self.seen == {"dmy"}

    @property
    def may_be_relative(self) -> bool:
        """46265 is a day in 2026 to a spreadsheet, and a count of seconds in a trace. Only fractions suggest days."""
        return bool(self.serials) and (self.stray or True not in self.serials)

    def peek(self, value: object) -> tuple[float, ...]:
        """As `read`, for a value from which nothing should be learned. Empty unless it is surely a time."""
        clock = Clock(self.zone, self.order)
        times = clock.read(value)
        return times if times and not clock.serials else ()

    def read(self, value: object) -> tuple[float, float] | None:
        """The time if the month comes first, and if the day does. None unless it is one."""
        text = " ".join(str(value)[:100].split())
        try:
            readings = [self._seconds(reading) for reading in self._readings(text)]
        except (ValueError, ArithmeticError, OSError):
            return None
        return (readings[0], readings[-1]) if all(3e8 < seconds < 1e10 for seconds in readings) else None

    def _seconds(self, time: datetime | float) -> float:
        if not isinstance(time, datetime):
            return time
        return (time if time.tzinfo else time.replace(tzinfo=self.zone or timezone.utc)).timestamp()

    def _readings(self, text: str) -> list[datetime | float]:
        if number := _NUMBER.fullmatch(text):
            return [self._from_number(text.replace(number[1], "") if number[1] else text.replace(",", "."))]
        try:
            return [datetime.fromisoformat(text.replace("Z", "+00:00"))]
        except ValueError:
            text = _NAME_AFTER_OFFSET.sub("", _NOISE.sub(" ", re.sub("[\u5e74\u6708]", "-", text)))
        date = _DAY_AND_MONTH.search(text)
        if not date:
            return [self._parse(text)]
        if date[2] == "-" and len(date[4]) == 2:
            raise ValueError  # 26-08-27 may begin with its year
        first, second, year = int(date[1]), int(date[3]), f"20{date[4]}"[-4:]
        if max(first, second) > 12:
            orders = ["dmy" if first > 12 else "mdy"]
            self.seen.update(orders)
        else:
            orders = [self.order] if self.order else ["dmy"] if date[2] == "." else ["mdy", "dmy"]
        days = {"mdy": f"{first}-{second}", "dmy": f"{second}-{first}"}
        return [self._parse(f"{text[: date.start()]}{year}-{days[order]}{text[date.end() :]}") for order in orders]

    def _from_number(self, text: str) -> datetime | float:
        number = float(text)
        if re.fullmatch(r"20\d{6}(\d{6})?", text):
            return datetime.strptime(text.ljust(14, "0"), "%Y%m%d%H%M%S")
        days = (_EPOCH - _SPREADSHEET_EPOCH).days
        if _PLAUSIBLE[0] < (number - days) * 86400 < _PLAUSIBLE[1]:
            self.serials.add(not number.is_integer())
            return _SPREADSHEET_EPOCH + timedelta(seconds=round(number * 86400))
        for unit in (1, 1e3, 1e6, 1e9):
            if _PLAUSIBLE[0] < number / unit < _PLAUSIBLE[1]:
                return number / unit
        self.stray = True
        raise ValueError

    def _parse(self, text: str) -> datetime:
        time: datetime = parser.parse(text, default=_NO_YEAR, tzinfos=self._named_zone)
        return time

    def _named_zone(self, name: str | None, offset: int | None) -> tzinfo | int | None:
        if offset is not None or name is None:
            return offset
        if name not in _ZONES and self.zone is None:
            raise ValueError  # CST and IST, say, each stand for several
        return _ZONES[name] * 3600 if name in _ZONES else self.zone

    def bound(self, flag: str, text: str) -> float:
        """The value of --since or --until. A date alone takes in its whole day."""
        readings = self.read(text)
        if readings is None or readings[0] != readings[1]:
            cause = "is not a time" if readings is None else "may have the day or the month first"
            raise BadInput(f"{flag} {text[:80]!r} {cause}; write it as 2026-08-27 or 2026-08-27T10:00:00Z")
        if flag == "--since":
            return readings[0]
        if not re.search(r":|\d{9}|\dT\d|[ap]m", text, re.IGNORECASE):
            day = datetime.fromtimestamp(readings[0], self.zone or timezone.utc)
            return (day + timedelta(days=1)).timestamp() - 1e-6
        return readings[0] + (1 - 1e-6 if readings[0].is_integer() else 0)  # times are shown to the second
