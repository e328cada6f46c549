"""The memory that hand-offs write, as this rank registered it with its back end: KV pages, then each state."""

from __future__ import annotations

import json
from collections.abc import Sequence

import numpy
from xxhash import xxh3_64_intdigest

from sglang_guard.engine.compat import handoff, transfer
from sglang_guard.engine.compat.protocols import Indices, Scheduler
from sglang_guard.engine.kv_bytes.buffers import require_sound
from sglang_guard.engine.records import Part
from sglang_guard.kv.pool import Kernel, Pool, Unsupported

_NONE = numpy.empty(0, "int64")


class Registered:
    def __init__(self, scheduler: Scheduler, kernel: Kernel) -> None:
        """Raises Unsupported, with the reason."""
        if reason := transfer.why_not_in_place(scheduler):
            raise Unsupported(reason)
        manager = transfer.manager(scheduler)
        args, device = manager.kv_args, scheduler.device
        self._pages = Pool(device, args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens)
        tables = zip(args.state_data_ptrs, args.state_data_lens, args.state_item_lens, strict=True)
        self._states = [Pool(device, *table) for table in tables]
        self._paged = [kind.value != "mamba" for kind in args.state_types]
        self._forward = handoff.running_forward(scheduler)
        self._device, self._stream = scheduler.device_module, handoff.own_stream(scheduler)
        self._shape = [args.page_size, args.kv_item_lens, args.state_item_lens]
        if any(tails := getattr(args, "state_window_tails", ())):  # the legs may keep windows of different lengths
            self._shape.append(tails)
        require_sound([self._pages, *self._states], [kernel])

    def layout(self, tp_size: int) -> int:
        """Two ranks hold the same bytes if this agrees."""
        return xxh3_64_intdigest(json.dumps([tp_size, *self._shape], default=int).encode()) >> 2 | 2

    def scrub(self, parts: Sequence[Part]) -> None:
        slots = [[numpy.asarray(part.pages) for part in parts]]
        slots += [[own_slots(part, i, paged) for part in parts] for i, paged in enumerate(self._paged)]
        joined = (numpy.concatenate([_NONE, *filter(len, each)]) for each in slots)
        spans = [(pool, each) for pool, each in zip([self._pages, *self._states], joined, strict=True) if len(each)]
        if self._forward is not None:  # an overlapped step may still write for the pages' last owner
            self._stream.wait_stream(self._forward)
        with self._device.stream(self._stream):
            for pool, each in spans:
                pool.scrub(each, wait=pool is spans[-1][0])

    def digests(self, parts: Sequence[Part]) -> list[int]:
        """The digests of a hand-off's chunks add up to its digest."""
        with self._device.stream(self._stream):
            found = self._pages.digest([(numpy.asarray(part.pages), part.first) for part in parts])
            for i, pool in enumerate(self._states):
                digests = pool.digest([(own_slots(part, i, self._paged[i]), 0) for part in parts])
                found = [total + (2 * i + 3) * digest for total, digest in zip(found, digests, strict=True)]
        return found


def own_slots(part: Part, state: int, paged: bool) -> Indices:
    """A state's indices. Some releases list a paged state from the prompt's start: a shared prefix is left out."""
    indices = part.states[state] if part.states and state < len(part.states) else None
    if indices is None:
        return _NONE
    flat = numpy.asarray(indices if paged else indices[0], dtype="int64").ravel()
    return flat[max(0, len(flat) - part.first - len(part.pages)) :] if paged else flat
