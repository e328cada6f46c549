"""The memory that hand-offs write, as this rank registered it with its back end: KV pages, then each state."""

from __future__ import annotations

import json
from collections.abc import Sequence

import numpy
from xxhash import xxh3_64_intdigest

from sglang_guard.engine.compat import transfer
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
        self._forward = getattr(scheduler, "forward_stream", None) if device != "cpu" else None
        self._device = scheduler.device_module
        shape = [manager.attn_tp_size, args.page_size, args.kv_item_lens, args.state_item_lens]
        # Two ranks hold the same bytes only if these agree.
        self.layout = xxh3_64_intdigest(json.dumps(shape, default=int).encode()) >> 2 | 2
        require_sound([self._pages, *self._states], [kernel])

    def _own_states(self, part: Part) -> list[tuple[int, Pool, Indices]]:
        """Some releases list a paged state from the prompt's start. The pages of a shared prefix are left out."""
        own, pages = [], part.first + len(part.pages)
        for i, indices in enumerate(part.states or ()):
            if indices is not None:
                flat = numpy.asarray(indices if self._paged[i] else indices[0], dtype="int64").ravel()
                own.append((i, self._states[i], flat[max(0, len(flat) - pages) :] if self._paged[i] else flat))
        return own

    def scrub(self, part: Part) -> None:
        if self._forward is not None:  # an overlapped step may still write for the pages' last owner
            self._device.current_stream().wait_stream(self._forward)
        self._pages.scrub(part.pages)
        for _, pool, indices in self._own_states(part):
            pool.scrub(indices)

    def digests(self, parts: Sequence[Part]) -> list[int]:
        """The digests of a hand-off's chunks add up to its digest."""
        found = self._pages.digest([(numpy.asarray(part.pages), part.first) for part in parts])
        if self._states:
            owned = [{i: indices for i, _, indices in self._own_states(part)} for part in parts]
            for i, pool in enumerate(self._states):
                digests = pool.digest([(own.get(i, _NONE), 0) for own in owned])
                found = [total + (2 * i + 3) * digest for total, digest in zip(found, digests, strict=True)]
        return found
