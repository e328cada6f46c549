"""Stores beside the KV: the routed experts and the indexer's top-k, which SGLang keeps by slot and returns on request.

Only a forward pass writes a slot's row. A hand-off, a restore, a load or a move of accepted drafts fills the slot's KV
and leaves the row of its last owner. So each row is stamped with a hash of the tokens up to its own, and a request that
reads a row with another stamp gets zeros. How a request came by its slots therefore does not matter. On decode, the
rows of the prompt are all zeros.
"""

from __future__ import annotations

import secrets
import weakref
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import wrapt
from xxhash import xxh3_64

from sglang_guard.engine.compat import side_stores
from sglang_guard.engine.compat.protocols import Req, Tensor
from sglang_guard.engine.compat.side_stores import BATCHES, CAPTURE, RESULTS, RUNNER
from sglang_guard.engine.hooks.patching import Function, hook, on_error
from sglang_guard.engine.hooks.rank import Rank
from sglang_guard.engine.hooks.records import attach_guard
from sglang_guard.engine.tenants.scheduler import public_length
from sglang_guard.policy.capacity import Role
from sglang_guard.policy.protections import Protection, active, off, unavailable

_NOBODYS = 0  # the stamp of a row that no request may read
_SEED = secrets.randbits(64)
_PROCESSOR = f"{RESULTS}:SchedulerBatchResultProcessor"


def protections(rank: Rank, states: dict[str, Protection]) -> list[object]:
    """Build the protection if SGLang keeps such a store, and enter its state."""
    capturers = side_stores.capturers()
    if rank.role is Role.DECODE and side_stores.is_left_out_of_handoffs(rank.scheduler):
        states["side_stores"] = unavailable(
            "This model's indexer reads up to three keys of a page's last owner, because a hand-off leaves them out."
        )
    elif capturers:
        states["side_stores"] = active("A request gets the routed experts and top-k of its own tokens, or zeros.")
    else:
        states["side_stores"] = off("SGLang keeps no routed experts and no indexer top-k.")
    kept = [capturer for capturer in capturers if capturer.host_cache is not None]
    return [SideStores(kept, bool(rank.settings.public_prefix))] if kept else []


class _Stamper:
    """The stamps of one request's rows. They are equal to another's exactly where the prefix cache may share KV."""

    def __init__(self, req: Req, has_public_prefixes: bool) -> None:
        # With embeddings the ids do not say what was computed, so such a request shares with nobody.
        embedded = req.input_embeds is not None or req.positional_embed_overrides is not None
        self._empty = xxh3_64(secrets.token_bytes() if embedded else ascii(req.extra_key).encode(), _SEED)
        self._salt = xxh3_64(ascii(req.cache_salt).encode(), _SEED).intdigest()
        self._public = public_length(req) if has_public_prefixes else 0
        self._hash, self._hashed = self._empty.copy(), 0

    def stamps(self, req: Req, start: int, tokens: Iterable[int]) -> list[int]:
        """For these tokens, if they follow the request's first `start`."""
        if start < self._hashed:
            self._hash, self._hashed = self._empty.copy(), 0
        self._hash.update(known := _tokens(req, self._hashed, start))
        self._hashed += len(known)
        running, stamps = self._hash.copy(), []
        for position, token in enumerate(tokens, start):
            running.update(token.to_bytes(8, "little", signed=True))
            stamps.append(running.intdigest() ^ (0 if position < self._public else self._salt))
        return stamps


def _tokens(req: Req, start: int, stop: int) -> array[int]:
    prompt = len(req.origin_input_ids)
    tokens = array("q", req.origin_input_ids[start:stop])
    tokens.extend(req.output_ids[max(0, start - prompt) : max(0, stop - prompt)])
    return tokens


@dataclass(frozen=True)
class _Pass:
    """What a forward pass computes. It travels to the host on the tensor of the pass's slots."""

    reqs: list[Req] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)  # of each request's rows
    inputs: Tensor = None  # each row's token, and each row's position


_DRAFT = _Pass()


class _StampedRows(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """Stands in for a store's tensor. SGLang indexes that with slots that it has already copied to the host."""

    def __init__(self, rows: Tensor, guard: SideStores) -> None:
        super().__init__(rows)
        self._self_guard, self._self_stamps = guard, np.full(len(rows), _NOBODYS, np.uint64)

    def __setitem__(self, slots: Tensor, rows: Tensor) -> None:
        computed = getattr(slots, "_guard", self._self_guard.running)
        if computed is not _DRAFT:  # a draft model shares the slots, and would overwrite the served model's rows
            self.__wrapped__[slots] = rows
            self._self_stamps[slots.numpy()] = self._self_guard.stamps_written(computed, len(slots))

    def __getitem__(self, slots: Tensor) -> Any:
        rows = self.__wrapped__[slots]  # a copy
        rows[self._self_guard.foreign(self._self_stamps[slots.numpy()])] = 0
        return rows


class SideStores:
    def __init__(self, capturers: list[Any], has_public_prefixes: bool) -> None:
        self._capturers, self._has_public_prefixes = capturers, has_public_prefixes
        self._stampers: weakref.WeakKeyDictionary[object, _Stamper] = weakref.WeakKeyDictionary()
        self._reader: Req | None = None
        self.running: _Pass | None = None  # without the overlap scheduler, a pass stores its rows before it returns
        for capturer in capturers:
            capturer.host_cache.buffer = _StampedRows(capturer.host_cache.buffer, self)

    @hook(f"{BATCHES}:ForwardBatch.init_new")
    def init_new(self, original: Function, kind: type, batch: Any, *args: object, **kwargs: object) -> object:
        """With a store beside the KV, note the requests of each forward pass."""
        forward_batch = original(kind, batch, *args, **kwargs)
        attach_guard(forward_batch, list(batch.reqs))
        return forward_batch

    @hook(f"{RUNNER}:ModelRunner.forward")
    def forward(self, original: Function, runner: Any, forward_batch: Any, *args: object, **kwargs: object) -> object:
        """With a store beside the KV, note which token each row of a forward pass is for."""
        self.running = computed = _DRAFT if runner.is_draft_worker else self._describe(forward_batch)
        try:
            output = original(runner, forward_batch, *args, **kwargs)
        finally:
            self.running = None
        for name in side_stores.STORES.values():
            if (captured := getattr(output, name)) is not None:
                attach_guard(captured.out_cache_loc, computed)
        return output

    @hook(f"{CAPTURE}:TopkCaptureOutput.map_device_tensors")
    def map_device_tensors(self, original: Function, captured: Any, fn: Function) -> None:
        """Copy a forward pass's tokens to the host along with a store's rows, so that nothing waits for them."""
        computed = getattr(captured.out_cache_loc, "_guard", None)
        original(captured, fn)
        if computed is not None and computed.inputs is not None:
            computed = _Pass(computed.reqs, computed.counts, fn(computed.inputs))
        attach_guard(captured.out_cache_loc, computed)

    @hook(f"{_PROCESSOR}._maybe_collect_routed_experts", f"{_PROCESSOR}._maybe_collect_indexer_topk", called_in=RESULTS)
    def collect(self, original: Function, processor: object, req: Req) -> None:
        """Give a request zeros in place of any routed experts or top-k that were computed for other tokens."""
        self._reader = req
        try:
            original(processor, req)
        finally:
            self._reader = None

    @on_error("tell whose rows a forward pass computes", None)
    def _describe(self, forward_batch: Any) -> _Pass | None:
        if not (counts := side_stores.rows_per_request(forward_batch, self._capturers)):
            return None
        total = sum(counts)
        for capturer in self._capturers:
            # An indexer that has nothing to choose captures nothing, which would leave an earlier batch's rows here.
            capturer.device_cache.buffer[:total].zero_()
        inputs = torch.stack([forward_batch.input_ids[:total], forward_batch.positions[:total]])
        return _Pass(getattr(forward_batch, "_guard", []), counts, inputs)

    @on_error("stamp the rows of a forward pass", _NOBODYS)
    def stamps_written(self, computed: _Pass | None, size: int) -> Any:
        """The stamps of a pass's rows. Padding follows them."""
        if computed is None:
            return _NOBODYS
        (tokens, positions), stamps, first = computed.inputs.tolist(), [_NOBODYS] * size, 0
        for req, count in zip(computed.reqs, computed.counts, strict=False):
            # In a tree of drafts, only the leading chain is in the slots that its tokens will keep.
            start, chain = positions[first], 1
            while chain < count and positions[first + chain] == start + chain:
                chain += 1
            stamps[first : first + chain] = self._stamps(req, start, tokens[first : first + chain])
            first += count
        return np.array(stamps[:size], np.uint64)

    @on_error("tell whose rows a request reads", slice(None))
    def foreign(self, found: Tensor) -> Any:
        """An index of the rows that are not the reader's. SGLang reads up to the token before its last."""
        req = self._reader
        assert req is not None
        stop = len(req.origin_input_ids) + len(req.output_ids_through_stop) - 1
        start = stop - len(found)
        return torch.from_numpy(found != np.array(self._stamps(req, start, _tokens(req, start, stop)), np.uint64))

    def _stamps(self, req: Req, start: int, tokens: Iterable[int]) -> list[int]:
        if (stamper := self._stampers.get(req)) is None:
            stamper = self._stampers[req] = _Stamper(req, self._has_public_prefixes)
        return stamper.stamps(req, start, tokens)
