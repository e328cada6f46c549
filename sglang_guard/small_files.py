"""Files that are read whole: keys, settings and lists.

Every failure is a ValueError that gives the cause and never the content. The caller adds the file's name.
"""

import io
import json
import os
from pathlib import Path

MAX_KEY_FILE_BYTES = 4096


def is_pipe(path: str) -> bool:
    """A pipe can be read only once. A later reader would wait for ever, or find it empty."""
    return os.path.exists(path) and Path(path).is_fifo()  # alone, is_fifo() raises for a path that cannot be reached


def read_bytes(path: str | os.PathLike[str], limit: int) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise ValueError(f"cannot read it: {error.strerror}") from error
    if len(data) > limit:
        raise ValueError(f"larger than the limit of {limit / 1024:g} KiB")
    return data


def to_text(data: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, drop a byte order mark, and turn every kind of line end into a newline."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeError:
        raise ValueError("not UTF-8 text; save it as UTF-8") from None


def read_keys(path: str | os.PathLike[str]) -> list[str]:
    """One key a line, without blank lines and the white space around each key."""
    lines = to_text(read_bytes(path, MAX_KEY_FILE_BYTES)).split("\n")
    return [key for line in lines if (key := line.strip())]
