"""The lines of a user's file or of standard input, and the records that log collectors wrap around them."""

from __future__ import annotations

import contextlib
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import orjson

from sglang_guard.inspect.findings import BadInput

MAX_LINE = 32 * 2**20  # characters; a prompt of a million tokens, logged as text and as ids, takes 12 million
TOO_LONG = "\0\n"  # stands for a longer line
LINE_LIMIT = f"longer than the limit of {MAX_LINE:,} characters"
# How SGLang starts a log line. Ranks follow the time: [2026-08-27 10:00:00 DP1 TP0].
STAMP = re.compile(r"\[(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(?:\.\d+)?)((?: \w+)*)\] ")

_BLOCK = 2**14
_PACKED = {
    b"PK\3\4": "a workbook or ZIP archive; save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV",
    b"PAR1": "a Parquet file; export it as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; pipe it in from zstdcat",
    b"\xfd7zXZ": "compressed with xz; pipe it in from xzcat",
    b"BZh9": "compressed with bzip2; pipe it in from bzcat",
}
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_CRI = re.compile(r"\S+ (stdout|stderr) ([FP]) ")


class _Gzip(gzip.GzipFile):
    """Ends at any damage, so that all the lines before it are read."""

    damage = ""

    def read1(self, size: int = -1) -> bytes:
        try:
            return b"" if self.damage else super().read1(size)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            self.damage = str(error)
            return b""


class TextFile:
    """Read once, line by line. `-` is standard input, and gzip is unpacked."""

    def __init__(self, path: str) -> None:
        self._path = path
        self.name = "standard input" if path == "-" else path
        self.damage = ""  # why the reading stopped early

    def __iter__(self) -> Iterator[str]:
        return itertools.chain.from_iterable(self._blocks())

    def _blocks(self) -> Iterator[Iterable[str]]:
        """Python runs once for many lines, and no line is held beyond the limit."""
        try:
            with contextlib.ExitStack() as opened:
                text = self._open(opened)
                while block := text.read(_BLOCK):
                    whole, newline, begun = block.rpartition("\n")
                    yield io.StringIO(whole + newline)
                    line = begun and begun + text.readline(MAX_LINE)
                    if len(line) > MAX_LINE:
                        while line and line[-1] != "\n":
                            line = text.readline(_BLOCK)
                        line = TOO_LONG
                    yield [line] if line else []
                self.damage = getattr(text.buffer, "damage", "")
        except (OSError, EOFError, zlib.error) as error:
            raise BadInput(f"cannot read {self.name}: {getattr(error, 'strerror', None) or error}") from None

    def _open(self, opened: contextlib.ExitStack) -> io.TextIOWrapper:
        piped = self._path == "-"
        stream: Any = opened.enter_context(open(0 if piped else self._path, "rb", closefd=not piped))  # noqa: SIM115
        if stream.peek(2).startswith(b"\x1f\x8b"):
            stream = opened.enter_context(_Gzip(fileobj=stream))
        head = stream.peek(4096)
        for magic, what in _PACKED.items():
            if head.startswith(magic):
                raise BadInput(f"{self.name} is {what}")
        # A progress bar's carriage returns must not shift the line numbers; some spreadsheets end lines with them.
        newline = None if head.count(b"\r") >= 2 * head.count(b"\n") else "\n"
        return opened.enter_context(io.TextIOWrapper(stream, json.detect_encoding(head), "backslashreplace", newline))


def parse_json(text: str) -> Any:
    """None unless it is JSON."""
    try:
        return orjson.loads(text)
    except ValueError:
        try:  # Python also writes NaN and lone surrogates
            return json.loads(text.lstrip("\ufeff"))
        except (ValueError, RecursionError):
            return None


def log_lines(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Each line as its program wrote it, with its number: out of its wrapper, in one piece and without colours."""
    pending: dict[str, list[str]] = {}  # container runtimes cut lines at 16 KiB
    number = 0
    for number, line in enumerate(lines, 1):
        stream, ended = "", True
        if cri := _CRI.match(line):
            stream, ended, line = cri[1], cri[2] == "F", line[cri.end() :].rstrip("\r\n")
        elif line.startswith("{") and ('"log"' in line or '"MESSAGE"' in line or '"message"' in line):
            stream, ended, line = _unwrap(line)
        if not ended or stream in pending:
            pieces = pending.setdefault(stream, [])
            if len(pieces) * 2**14 <= MAX_LINE:
                pieces.append(line)
            if not ended:
                continue
            line = "".join(pending.pop(stream))
        yield number, _COLOUR.sub("", line) if "\x1b" in line else line
    for pieces in pending.values():
        yield number, "".join(pieces)


def _unwrap(line: str) -> tuple[str, bool, str]:
    """The stream, whether the line ends here, and the text, of a record from Docker, journald or a JSON logger."""
    record = parse_json(line)
    if not isinstance(record, dict):
        return "", True, line
    text = record.get("log", record.get("MESSAGE", record.get("message")))
    if isinstance(text, list):  # journald gives a line with colours as bytes
        with contextlib.suppress(TypeError, ValueError):
            text = bytes(text).decode(errors="backslashreplace")
    if not isinstance(text, str):
        return "", True, line
    if "stream" in record and record.keys() <= {"log", "stream", "time", "attrs"}:
        return str(record["stream"]), text.endswith("\n"), text
    origin = " ".join(str(record[key]) for key in ("_HOSTNAME", "_SYSTEMD_UNIT", "CONTAINER_NAME") if key in record)
    return origin, record.get("CONTAINER_PARTIAL_MESSAGE") != "true", text
