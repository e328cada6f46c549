"""The cells that matter of a text file's records, in a temporary file that DuckDB reads. Prompts never get there.

Each row has a kind:

- `export` is a request in a gateway's export or an ordinary server's log, and `prefill` or `decode` one on that leg;
- `rejection` is a scheduler's line that a prompt is too long, and `refusal` proof that the client got an error;
- `began` and `ended` follow a stream, and `source` shows that a source was logging at that time;
- `unreadable` has its cause as a note. `object` and `text` are JSON without a token count and lines that are no JSON,
  which matter only if their source proves to be a gateway.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, BinaryIO

import orjson

from sglang_guard.inspect.exposure.columns import Column, check_number
from sglang_guard.inspect.exposure.database import as_text

Picker = Callable[[tuple[Any, ...]], tuple[Any, ...]]
_NO_CELLS = operator.itemgetter(-4, -3, -2, -1)


class Spool:
    def __init__(self, file: BinaryIO, name: str) -> None:
        self.columns: list[Column] = []
        self._file, self._name, self._opening = file, name, b"["
        self._rows: list[tuple[Any, ...]] = []

    def picker(self, found: Mapping[Column, int]) -> Picker:
        """For the records that have their columns in these places."""
        self.columns += [column for column in found if column not in self.columns]
        check_number(self.columns, self._name)
        return operator.itemgetter(-4, -3, -2, -1, *(found.get(column, -5) for column in self.columns))

    def add(
        self, line: int, source: int, kind: str, note: Any = None, cells: Iterable[Any] = (), pick: Picker = _NO_CELLS
    ) -> None:
        self._rows.append(pick((*cells, None, line, source, kind, note)))
        if len(self._rows) == 256:
            self._flush()

    def finish(self) -> str:
        """SQL for the rows in the file $path. The cells of `columns` are c0, c1 and so on."""
        self._flush()
        self._file.write(b"[]" if self._opening == b"[" else b"]")
        cells = "".join(f", row[{number + 5}] as c{number}" for number in range(len(self.columns)))
        return f"""select row[1]::bigint as line, row[2]::int as source, row[3] as kind, row[4] as note {cells}
            from read_json($path, format = 'array', records = false, columns = {{row: 'varchar[]'}})"""

    def _flush(self) -> None:
        try:
            data = orjson.dumps(self._rows)
        except TypeError:  # a lone surrogate, or an integer of over 64 bits
            data = b""
        if not data or len(data) > 2**18:
            data = orjson.dumps([[cell if cell is None else as_text(cell) for cell in row] for row in self._rows])
        if self._rows:
            self._file.write(self._opening + data[1:-1])
            self._opening, self._rows = b",", []
