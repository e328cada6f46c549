"""The buffers that copies write on one rank. Every layout is described by what SGLang registers for a hand-off.

A *component* is the KV pages, or one of the states that travel beside them. Its buffers are arrays of equal items, and
a copy names the same items in each, so one design serves every layout. Only the start-up code here knows a pool's
class. It compares SGLang's lists with the pool's own tensors, to find a buffer that SGLang has not registered.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sglang_guard.engine.compat import pools
from sglang_guard.engine.compat.pools import Array, Kind
from sglang_guard.engine.compat.protocols import Scheduler
from sglang_guard.engine.hooks.patching import on_error
from sglang_guard.kv.marks import DEFAULT_STEP, MARK_BYTES, SPACING

# By SGLang's names for its states. The indices of any other state may not name whole items, so nothing is done with it.
_KINDS = {
    **dict.fromkeys(("dsa", "block_scale", "qsa_compressed", "minimax_index_k", "minimax_dense_kv"), Kind.PAGES),
    **dict.fromkeys(("swa", "block_scale_swa"), Kind.WINDOW),
    **dict.fromkeys(("dsa_tail", "qsa_pending"), Kind.REQUEST),
    **dict.fromkeys(("swa_ring", "c128_state"), Kind.OWN),
    "mamba": Kind.MAMBA,
}
# These belong to a draft model, and their indices may name rows that no copy writes.
_DRAFT_RINGS = ("draft_ring", "corrector_ring", "request_row")
_SPLIT_BY_HEAD = ("KV pages", "swa")  # between unequal tensor-parallel sizes

_Table = tuple[list[int], list[int], list[int]]  # addresses, sizes and bytes to an item


class Component(NamedTuple):
    name: str
    kind: Kind
    page_tokens: int  # the slots of a request's tokens to an item, where its kind is paged
    state: int | None = None  # its place among a hand-off's states, or None if the KV pages' indices number it
    draft: bool = False
    on_host: bool = False
    registered: bool = True  # if not, the pool has it and no hand-off writes it

    def __str__(self) -> str:
        return f"the draft model's {self.name}" if self.draft else self.name


class Buffer(NamedTuple):
    """kv.pool.Pool defines `rows` and `step`."""

    component: Component
    address: int
    size: int
    item_bytes: int
    rows: int
    step: int
    listed: Array | None  # how compat.pools describes it, if it knows the pool's class


@dataclass(slots=True)
class Buffers:
    page_size: int
    found: list[Buffer] = field(default_factory=list)
    left_alone: list[str] = field(default_factory=list)  # a draft model's, which cannot change an answer
    gaps: list[str] = field(default_factory=list)  # in words that can follow "cannot cover"


def of_rank(scheduler: Scheduler) -> Buffers:
    """This rank's buffers. A pool that cannot be described is a gap, and does not stop the start."""
    return _of_rank(scheduler) or Buffers(1, gaps=[f"a pool of the class {type(pools.target(scheduler)).__name__}"])


@on_error("list the KV pool's buffers", None)
def _of_rank(scheduler: Scheduler) -> Buffers | None:
    listing = {array.tensor.data_ptr(): array for array in pools.of_target(scheduler) if array.tensor.numel()}
    args, buffers = pools.registered(scheduler), Buffers(pools.target(scheduler).page_size)
    drafts = pools.addresses(pools.draft(scheduler)) - pools.addresses(pools.target(scheduler)) - listing.keys()
    on_host, unread = pools.in_host_memory(scheduler), pools.unread_indexes(scheduler)
    storages = {*pools.storages(pools.target(scheduler)), *pools.storages(pools.draft(scheduler))}
    for component, table in _components(scheduler, args, buffers):
        for address, size, item_bytes in zip(*table, strict=True):
            listed = listing.pop(address, None)
            if any(address in each and address + size > each.stop for each in storages):  # as 1.0.1's 4-bit MLA is
                buffers.gaps.append(f"{component}, for which SGLang gives a larger size than their memory has")
            elif item_bytes and size and address not in unread:
                own = component._replace(draft=address in drafts, on_host=address in on_host)
                strides = _strides(own, item_bytes, buffers.page_size, listed)
                buffers.found.append(Buffer(own, address, size, item_bytes, *strides, listed))
    for address, array in listing.items():
        if address not in unread and not on_host:
            buffers.found.append(_unregistered(array, buffers))
    return buffers


def _components(scheduler: Scheduler, args: Any, buffers: Buffers) -> Iterator[tuple[Component, _Table]]:
    # Under decode context parallelism, the allocator's page spans a page of each rank.
    pages = Component("KV pages", Kind.PAGES, scheduler.token_to_kv_pool_allocator.page_size)
    yield pages, (args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens)
    tables = zip(args.state_data_ptrs, args.state_data_lens, args.state_item_lens, strict=True)
    for state, (kind, table) in enumerate(zip(args.state_types, tables, strict=True)):
        if kind.value in _KINDS:
            tokens = pools.index_page_tokens(buffers.page_size) if kind.value == "dsa" else buffers.page_size
            yield Component(kind.value, _KINDS[kind.value], tokens, state), table
        elif table[0] and kind.value in _DRAFT_RINGS:
            buffers.left_alone.append(f"the draft model's {kind.value}")
        elif table[0]:
            buffers.gaps.append(f"state of the kind {kind.value}")


def _strides(component: Component, item_bytes: int, page_size: int, listed: Array | None) -> tuple[int, int]:
    """The rows of an item, and the step between marks that puts one into each rank's share of a row."""
    if listed is not None and listed.tensor[:1].nbytes * listed.rows == item_bytes:
        return listed.rows, max(listed.step, MARK_BYTES)
    if component.name in _SPLIT_BY_HEAD and item_bytes % page_size == 0:
        return page_size, DEFAULT_STEP
    return 1, SPACING


def _unregistered(array: Array, buffers: Buffers) -> Buffer:
    """A buffer that SGLang does not register. It takes the indices of a registered component of its kind.

    DSA's index beneath a sliding window is one. Stock SGLang reads the last owner's bytes there after every hand-off.
    """
    alike = (each.component for each in buffers.found if each.component.kind is array.kind)
    state = next((each.state for each in alike), None)
    component = Component(array.name, array.kind, buffers.page_size, state, registered=False)
    tensor = array.tensor
    return Buffer(component, tensor.data_ptr(), tensor.nbytes, tensor[:1].nbytes * array.rows, 1, SPACING, array)
