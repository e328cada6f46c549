"""DuckDB, shut off from the network and from every file but the user's and its own temporary ones.

Users' text reaches it only as data or as a parameter. In SQL, their columns go by number.
"""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

from sglang_guard.inspect.findings import BadInput

_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "memory_limit": "256MB",  # what does not fit goes to the temporary folder
    "threads": 1,  # rows are numbered in the file's order
}


def as_text(value: object) -> str:
    """Short enough for DuckDB, and valid Unicode."""
    return str(value)[:1000].encode(errors="backslashreplace").decode()


class Database:
    def __init__(self, connection: Any, folder: str) -> None:
        self.connection, self.folder = connection, folder
        self.parameters: dict[str, Any] = {}  # that every statement may use

    def run(self, sql: str, **parameters: Any) -> Any:
        known = self.parameters | parameters
        used = {name: known[name] for name in re.findall(r"\$(\w+)", sql)}
        texts = {name: as_text(value) for name, value in used.items() if isinstance(value, str)}
        return self.connection.execute(sql, used | texts)

    def one(self, sql: str, **parameters: Any) -> Any:
        """The first row, or None."""
        return self.run(sql, **parameters).fetchone()

    def rows(self, sql: str, **parameters: Any) -> Iterator[Any]:
        """Run nothing else until the last one is taken."""
        return iter(self.run(sql, **parameters).fetchone, None)

    @contextlib.contextmanager
    def failing_as(self, message: str) -> Iterator[None]:
        """For reading a file that may be damaged."""
        import duckdb

        try:
            yield
        except duckdb.OutOfMemoryException:
            raise
        except duckdb.Error:
            raise BadInput(message) from None


@contextlib.contextmanager
def connect(paths: Sequence[str]) -> Iterator[Database]:
    """DuckDB's own messages may quote a cell, so they are not passed on."""
    try:
        import duckdb
    except ImportError:
        raise BadInput("this command needs DuckDB: pip install 'sglang-guard[exposure]'") from None
    with tempfile.TemporaryDirectory() as folder, duckdb.connect(config=_SETTINGS | {"temp_directory": folder}) as db:
        db.execute("set allowed_directories = ?", [[folder]])
        db.execute("set allowed_paths = ?", [[as_text(os.path.realpath(path)) for path in paths]])
        db.execute("set timezone = 'UTC'; set enable_progress_bar = false; set enable_external_access = false")
        try:
            yield Database(db, folder)
        except duckdb.OutOfMemoryException:
            raise MemoryError from None
        except duckdb.IOException:
            raise BadInput("cannot keep the list in a temporary file; set TMPDIR to a folder with more room") from None
