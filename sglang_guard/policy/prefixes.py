"""Public prefixes: what a file declares, where a prompt's public part ends, and how tenants part there."""

from __future__ import annotations

import itertools
import json
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

from sglang_guard.policy.table import BoundedTable

Declared = str | list[int] | dict[str, Any]  # text, token ids, or the fields of a chat request

OPEN_ENDED = "open_ended"  # in a chat request: the last message may go on

_TOKEN_BITS = 24  # ids of public tokens stay below this; vocabularies are below 2**20
_LAST_NUMBER = 2 ** (63 - _TOKEN_BITS) - 1
_REMEMBERED = 2**18


def parse(text: str, must_be_json: bool) -> Declared:
    """Token ids or chat messages if the text is such JSON, and otherwise the text less its last line ends."""
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        if must_be_json:
            detail = "nested too deeply" if isinstance(error, RecursionError) else error
            raise ValueError(f"not valid JSON: {detail}") from None
        data = None
    if isinstance(data, list) and data and all(type(item) is int for item in data):
        if not all(0 <= item < 2**_TOKEN_BITS for item in data):
            raise ValueError(f"token ids must be from 0 to {2**_TOKEN_BITS - 1}")
        return data
    request = data if isinstance(data, dict) else {"messages": data}
    messages = request.get("messages")
    if isinstance(messages, list) and messages and all(isinstance(item, dict) and "role" in item for item in messages):
        open_ended = request.get(OPEN_ENDED, False)
        if type(open_ended) is not bool or (open_ended and not isinstance(messages[-1].get("content"), str)):
            raise ValueError(f"{OPEN_ENDED} must be true or false, and needs a last message whose content is text")
        return request
    if must_be_json:
        raise ValueError('expected a list of token ids, a list of chat messages, or {"messages": [...]}')
    if not text.strip():
        raise ValueError("the file is empty")
    return text.rstrip("\n")


def common_start(prompts: Sequence[Sequence[int]]) -> list[int]:
    columns = itertools.takewhile(lambda column: len(set(column)) == 1, zip(*prompts, strict=False))
    return [column[0] for column in columns]


def public_length(tokens: int, page: int, input_limit: int) -> int:
    """How much of a prefix can be public: its whole pages, unless they leave no room for a prompt.

    Auto-truncation must never cut into a prefix, because the outputs would take the place of public tokens.
    """
    length = tokens // page * page
    return length if length < input_limit else 0


class Boundaries:
    """Finds the longest public prefix that a prompt holds in full.

    A part of a prefix counts for nothing, because the place where a prompt leaves a prefix is private too. A tenant's
    own hits are as on stock between prompts that have the same public prefix, or none.
    """

    def __init__(self, prefixes: Iterable[Sequence[int]]) -> None:
        packed = {array("q", ids).tobytes() for ids in prefixes if ids}
        self._packed = sorted(packed, key=len, reverse=True)
        self.lengths = [len(prefix) // 8 for prefix in self._packed]

    def of(self, ids: array[int]) -> int:
        if not self._packed:
            return 0
        head = ids[: self.lengths[0]].tobytes()
        return next((len(prefix) // 8 for prefix in self._packed if head.startswith(prefix)), 0)


class Numbers:
    """A number for each namespace. None is ever given twice, so two namespaces cannot collide, as two hashes could.

    A namespace that was forgotten gets a new number, which costs it only what it had cached.
    """

    def __init__(self, remembered: int = _REMEMBERED, last: int = _LAST_NUMBER) -> None:
        self._last = last
        self._given = 0
        self._numbers: BoundedTable[str, int] = BoundedTable(remembered)

    def of(self, namespace: str) -> int | None:
        """None once the numbers are used up: after 17 years of a thousand new namespaces a second."""
        number = self._numbers.get(namespace)
        if number is None:
            if self._given == self._last:
                return None
            number = self._given = self._given + 1
        self._numbers.put(namespace, number)
        return number


def tagged(ids: array[int], boundary: int, number: int) -> array[int]:
    """The ids, with a namespace's number in the high bits of the first private token.

    That token then differs from every other namespace's and from any public one, so a radix tree forks there.
    """
    if len(ids) <= boundary:
        return ids
    copy = ids[:]
    copy[boundary] = number << _TOKEN_BITS | ids[boundary] % 2**_TOKEN_BITS
    return copy
