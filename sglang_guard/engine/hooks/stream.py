"""The guard's own stream on a rank's device. The scheduler queues work there and polls an event; it never waits."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Protocol

from sglang_guard.engine.compat import handoff
from sglang_guard.engine.compat.protocols import Scheduler


class Event(Protocol):
    def query(self) -> bool: ...


class _Done:
    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True


DONE: Event = _Done()


class Stream:
    """On a CPU there is no stream, and work has ended when its call returns."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._device = scheduler, scheduler.device_module
        self._on_device = scheduler.device != "cpu"
        # Torch hands streams out in turn from a small pool for each priority. At the forward pass's own priority we
        # could be given its very stream, and would then wait for it.
        self._stream = self._device.Stream(priority=-1) if self._on_device else None

    def current(self) -> contextlib.AbstractContextManager[object]:
        """Inside, this thread's work goes to this stream."""
        return self._device.stream(self._stream) if self._on_device else contextlib.nullcontext()

    @contextlib.contextmanager
    def at_start_up(self) -> Iterator[None]:
        """Like current(), but first wait until the device has finished setting the pools up."""
        self._device.synchronize()
        with self.current():
            yield

    def event(self) -> Event:
        """An event that fires when all that has been queued here has ended."""
        return self._stream.record_event() if self._stream is not None else DONE

    def follow(self, event: object) -> None:
        """Start nothing more here until this event of another stream has fired."""
        if self._stream is not None:
            self._stream.wait_event(event)

    def follow_last_owner(self) -> None:
        """Start nothing more here until the forward pass in flight has ended, unless SGLang has waited for that.

        Under the overlap scheduler, a request takes one more step after it has finished and its pages have been freed.
        """
        if self._stream is not None and not handoff.waits_for_last_owner():
            self._stream.wait_stream(self._scheduler.forward_stream)

    def lead_next_owner(self) -> None:
        """Let no later forward pass start before what has been queued here, in case those pages are freed meanwhile."""
        if self._stream is not None:
            self._scheduler.forward_stream.wait_stream(self._stream)
            if not self._scheduler.enable_overlap:
                self._scheduler.schedule_stream.wait_stream(self._stream)
