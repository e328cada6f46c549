"""The ownership ledger's tags on one device. No method waits for the device. ledger_reference.py has the terms."""

from __future__ import annotations

import functools
import secrets
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch

from sglang_guard.kv import ledger_reference as reference
from sglang_guard.kv.ledger_reference import ERASED, ON_TRUST, RESERVED, SPOILED, Array, Book, Step

_PROGRAMS = 1024  # A step is spread over about this many programs, so that even one long row keeps a GPU busy.


class Sizes(NamedTuple):
    """How many slots each pool has, its padding included."""

    slots: int
    window_slots: int = 0
    state_slots: int = 0
    window: int = 0  # the tokens that a sliding window spans


class Owner(NamedTuple):
    """All that a request's tags depend on besides its tokens."""

    seed: int
    boundary: int = 0
    tenant: int = 0


class Ledger:
    def __init__(
        self,
        table: torch.Tensor,
        sizes: Sizes,
        to_window: torch.Tensor | None = None,
        to_state: torch.Tensor | None = None,
        spare: int = 0,
        triton: bool = False,
        key: int | None = None,
    ) -> None:
        """The tables are described in Book. `spare` more tags follow those of the pools, for HiCache's host slots.

        With `triton`, host memory gets the GPU's kernel too. The `key` of the hash is random unless it is given.
        """
        self.sizes, self._triton = sizes, triton or table.device.type != "cpu"
        self._key = secrets.randbits(63) if key is None else key
        zeros = functools.partial(torch.zeros, dtype=torch.int64, device=table.device)
        self.tags, self.accounts = zeros(sum(sizes[:3]) + spare), zeros((len(table), reference.COLUMNS))
        to_window = zeros(1) if to_window is None else to_window
        to_state = zeros(1).int() if to_state is None else to_state
        self.book = Book(self.tags, self.accounts, table, to_window, to_state, self.upload([*sizes, self._key]))
        is_window_mapped = not sizes.window_slots or len(to_window) >= sizes.slots
        if not (is_window_mapped and all(each.is_contiguous() for each in self.book)):
            raise ValueError("the tables of slots have an unknown layout")
        self._on_host = None if self._triton else Book._make(each.numpy() for each in self.book)
        self._even: dict[tuple[int, int], tuple[Array, Array]] = {}

    def upload(self, values: Array) -> torch.Tensor:
        tensor = torch.as_tensor(values, dtype=torch.int64, device=None if torch.is_tensor(values) else "cpu")
        if tensor.device == self.tags.device:
            return tensor
        return tensor.pin_memory().to(self.tags.device, non_blocking=True)

    def imply(self, tokens: Array, owner: Owner) -> list[int]:
        """Replace these tokens, in host memory, by their tags. Returns the account of a row that holds them."""
        total = _cpu_kernels().imply(tokens, *owner, self._key)
        return [total, int(tokens[-1]) if len(tokens) else owner.seed, len(tokens), 0, *owner[1:], 0, 0]

    def open(self, rows: Sequence[int], accounts: Sequence[Sequence[int]]) -> None:
        if self._on_host is not None:
            self._on_host.accounts[rows] = accounts
        else:
            both = self.upload(np.column_stack([rows, accounts]))
            self.accounts.index_copy_(0, both[:, 0], both[:, 1:])

    def places(self, row: int, start: int, stop: int) -> torch.Tensor:
        """The places of these positions' tags, with one line for the KV pool and one for a sliding window's, if any."""
        slots = self.book.table[row, start:stop].long().clamp_(0, self.sizes.slots - 1)
        if not self.sizes.window_slots:
            return slots[None]
        return torch.stack(
            [slots, self.book.to_window[slots].clamp_(0, self.sizes.window_slots - 1) + self.sizes.slots]
        )

    def reserve(self, places: torch.Tensor) -> None:
        """Note that a copy is on its way into these slots. A slot that already awaits one becomes SPOILED."""
        old = self.tags[places]
        self.tags[places] = ((old == RESERVED) | (old == SPOILED)) + RESERVED  # SPOILED is RESERVED + 1.

    def deliver(self, places: torch.Tensor, tags: Array) -> None:
        """End a reservation. A slot that another request was given meanwhile is erased, so both requests fail."""
        self.tags[places] = torch.where(self.tags[places] == RESERVED, self.upload(tags), ERASED)

    def read(self, places: torch.Tensor) -> torch.Tensor:
        """The tags that go with a backup of these slots. A slot that awaits another request's copy counts as erased."""
        found = self.tags[places]
        return torch.where((found == RESERVED) | (found == SPOILED), ERASED, found)

    def adopt(self, places: torch.Tensor, tags: Array) -> None:
        """Give these tags to the slots that came from storage."""
        old = self.tags[places]
        self.tags[places] = torch.where(old == ON_TRUST, self.upload(tags), old)

    def fill(self, places: Array, tag: int) -> None:
        self.tags.index_fill_(0, self.upload(places).flatten(), tag)

    def copy(self, source: Array, target: Array) -> None:
        self.tags[self.upload(target)] = self.tags[self.upload(source)]

    def even(self, entries: int, count: int) -> tuple[Array, Array]:
        """The counts and offsets of a step in which each entry has `count` tokens."""
        if (found := self._even.get((entries, count))) is None:
            both = self.uneven([count] * entries)
            found = self._even[entries, count] = both[0], both[1]
        return found

    def uneven(self, counts: Sequence[int]) -> Array:
        """The counts and offsets of a step whose entries have these numbers of tokens."""
        both = np.array([counts, np.cumsum(counts) - counts], dtype=np.int64)
        return self.upload(both) if self._triton else both

    def step(self, batch: Step) -> Array:
        """Queue a step on the current stream. Gives 1 for each entry that has failed, on a CPU as an array."""
        if self._on_host is not None:
            return _cpu_kernels().step(*self._on_host, *map(_as_array, batch[:6]), batch.checks, batch.tags)
        from sglang_guard.kv.ledger_kernels import BLOCK, WARPS, step

        (rows, width), entries = self.book.table.shape, len(batch.rows)
        found = torch.empty(entries, dtype=torch.int64, device=self.tags.device)
        given = *self.book, *(each.long().contiguous() for each in batch[:6]), int(batch.checks), int(batch.tags), found
        shares = min(-(-_PROGRAMS // entries), -(-width // BLOCK)) if batch.checks else 1
        if batch.checks:
            step[entries, 1](*given, 1, rows, width, BLOCK, num_warps=WARPS)  # claims
        step[entries, shares](*given, 0, rows, width, BLOCK, num_warps=WARPS)  # settles
        return found

    def self_test(self) -> bool:
        """Whether a row passes, and fails once its first slot has another tag. It borrows the table's last row."""
        row, table = len(self.accounts) - 1, self.book.table
        trial = Ledger(table, Sizes(3), triton=self._triton)
        before, slots = table[row, :2].clone(), self.upload([1, 2])
        table[row, :2] = slots
        found = []
        for start, spoil in ((0, False), (1, False), (1, True)):
            trial.open([row], [trial.imply(np.full(start, 7, np.int64), Owner(11, 0, 13))])
            trial.tags[1] += spoil
            lists = [row], [start + 1], [1], [start], [7, 7]
            found += trial.step(Step._make([*map(self.upload, lists), slots, True, True])).tolist()
        table[row, :2] = before
        return found == [0, 0, 1]


@functools.cache
def _cpu_kernels() -> ModuleType:
    """Imported on first use, which in a worker is the self-test, so that the GPU's kernel runs without numba."""
    from sglang_guard.kv import ledger_cpu

    return ledger_cpu


def _as_array(values: Array) -> Array:
    return np.ascontiguousarray(values if type(values) is np.ndarray else values.numpy(), np.int64)
