"""Decode's looks at the pages of hand-offs that have arrived: one launch for all of a step, and an event to poll."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from sglang_guard.engine.hooks.patching import on_error
from sglang_guard.engine.hooks.records import Look, ReceiverRecord
from sglang_guard.engine.hooks.stream import DONE, Event, Stream
from sglang_guard.kv.layout import Later
from sglang_guard.policy.handoff import Judge

_T = TypeVar("_T")


class Looks(Generic[_T]):
    def __init__(self, stream: Stream, queue: Callable[[Sequence[ReceiverRecord]], Later[Sequence[_T]]]) -> None:
        """`queue` launches the kernels, whose result has an entry for each hand-off."""
        self._stream, self._queue = stream, queue

    def advance(self, judge: Judge, arrived: Sequence[ReceiverRecord]) -> list[tuple[ReceiverRecord, _T | None]]:
        """Begin the looks that are due, and return those that have ended. None stands for an error of ours."""
        if due := [known for known in arrived if known.look is None and judge.is_due(known.handoff)]:
            event, results = self._launch(due) or (DONE, lambda: [None] * len(due))
            for i, known in enumerate(due):
                known.look = Look(event, results, i)
        ended = []
        for known in arrived:
            if known.look is not None and known.look.event.query():
                ended.append((known, _read(known.look)))
                known.look = None
        return ended

    @on_error("look at a hand-off's pages", None)
    def _launch(self, due: Sequence[ReceiverRecord]) -> tuple[Event, Later[Sequence[_T | None]]] | None:
        with self._stream.current():
            results = self._queue(due)
        return self._stream.event(), results if len(due) == 1 else functools.cache(results)


@on_error("read what was found in a hand-off's pages", None)
def _read(look: Look[_T]) -> _T:
    return look.results()[look.place]
