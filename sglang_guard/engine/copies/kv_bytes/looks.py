"""A *look* is a kernel that reads the pages of arrived hand-offs on decode. One launch serves all those of a step."""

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
        if due := [incoming for incoming in arrived if incoming.look is None and judge.is_due(incoming.handoff)]:
            event, results = self._launch(due) or (DONE, lambda: [None] * len(due))
            for i, incoming in enumerate(due):
                incoming.look = Look(event, results, i)
        ended = []
        for incoming in arrived:
            if incoming.look is not None and incoming.look.event.query():
                ended.append((incoming, _read(incoming.look)))
                incoming.look = None
        return ended

    @on_error("look at a hand-off's pages", None)
    def _launch(self, due: Sequence[ReceiverRecord]) -> tuple[Event, Later[Sequence[_T | None]]] | None:
        with self._stream.current():
            results = self._queue(due)
        return self._stream.event(), results if len(due) == 1 else functools.cache(results)


@on_error("read what was found in a hand-off's pages", None)
def _read(look: Look[_T]) -> _T:
    return look.results()[look.place]
