"""The ledger's check of each forward pass. It runs on the forward stream, before the model.

The ledger keeps a *tag* for each slot, which says whose tokens its KV is for. The check cannot run later, because the
overlap scheduler may then be rewriting the table of slots. Whatever else changes a tag is queued and runs before the
next check, so that tags change in the order in which the KV does.
"""

from __future__ import annotations

import collections
import functools
import secrets
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from xxhash import xxh3_64_intdigest

from sglang_guard.engine.compat import slots
from sglang_guard.engine.compat.protocols import Req, Tensor
from sglang_guard.engine.hooks.patching import Function, hook, on_error
from sglang_guard.engine.hooks.rank import Rank
from sglang_guard.engine.tenants.scheduler import public_length
from sglang_guard.kv.ledger import Ledger, Owner
from sglang_guard.kv.ledger_reference import CLEARED, TOTAL, Step

_SPECULATION = "sglang.srt.speculative"


class Checked(NamedTuple):
    """One step whose result SGLang has yet to read."""

    reqs: list[Req]
    failed: Tensor  # in host memory, once the event has fired
    event: Any
    kept: object  # tensors of other streams, which must outlive the step


class Steps:
    def __init__(self, rank: Rank, ledger: Ledger) -> None:
        self.ledger, self.is_on = ledger, True
        self.queued: collections.deque[Callable[[], object]] = collections.deque()  # storage's thread adds to it too
        # On decode, by row: a request before its first step, and its length.
        self.arrived: dict[int, tuple[Req, int]] = {}
        self.in_flight: dict[int, Checked] = {}  # by SGLang's number for the step
        self.drills: list[str] = []  # the starts of the ids of requests that are to fail
        self.drilled: Callable[[Req], None] = lambda _: None
        scheduler: Any = rank.scheduler
        self._scheduler = scheduler
        self._group, self._key = scheduler.attn_tp_group, secrets.randbits(64)
        self._has_public_prefixes = bool(rank.settings.public_prefix)
        self._first_state = ledger.sizes.slots + ledger.sizes.window_slots
        self.speculating: Any = None  # the batch, while a speculative worker runs it
        self.drafts: Step | None = None
        self._is_computing = False

    def implied(self, req: Req, length: int) -> tuple[Tensor, list[int]]:
        """The tags of a request's first tokens, and the account of a row that holds them."""
        # SGLang's extra_key ends in the adapter, and begins with the weights.
        seed, tenant = (
            xxh3_64_intdigest(ascii(key).encode(), self._key) >> 1 for key in (req.extra_key, req.cache_salt)
        )
        owner = Owner(seed, public_length(req) if self._has_public_prefixes else 0, tenant)
        prompt = np.asarray(req.origin_input_ids, np.int64)[:length]
        tags = np.concatenate([prompt, np.asarray(req.output_ids[: length - len(prompt)], np.int64)])
        return tags, self.ledger.imply(tags, owner)

    def of_states(self, states: Tensor) -> Tensor:
        """The places of these slots of Mamba's pool."""
        return states.reshape(-1).long() + self._first_state

    @hook(f"{slots.WORKER}:TpModelWorker.forward_batch_generation")
    @hook(f"{slots.WORKER}:BaseTpWorker.forward_batch_embedding")
    def forward(self, original: Function, worker: object, batch: Any, *args: object, **kwargs: Any) -> object:
        """Tag the slots that a forward pass writes, and check those that it reads."""
        whole = self.speculating or batch
        if self.is_on and worker is self._scheduler.tp_worker and whole.reqs and not whole.forward_mode.is_idle():
            kept = [self.queued.popleft() for _ in range(len(self.queued))] if self.queued else ()
            failed = self._check(whole, batch or kwargs["forward_batch"], bool(kwargs.get("is_verify")), kept)
            failed, event = self._to_host(failed, len(whole.reqs))
            self.in_flight[whole.forward_iter] = Checked(whole.reqs[:], failed, event, kept)
        self._is_computing = True
        try:
            return original(worker, batch, *args, **kwargs)
        finally:
            self._is_computing = False

    @on_error("check a forward pass's slots", None)
    def _check(self, batch: Any, inputs: Any, has_drafts: bool, queued: Sequence[Callable[[], object]]) -> Tensor:
        """`inputs` is the batch itself, or what SGLang has made of it to verify drafts."""
        ledger, rows = self.ledger, inputs.req_pool_indices
        for change in queued:
            change()
        if self.arrived:
            waiting = [self.arrived.pop(row) for req in batch.reqs if (row := slots.row_of(req)) in self.arrived]
            self._open(waiting)
        if has_drafts or batch.forward_mode.is_decode():
            entries = len(rows)
            spans = ledger.even(entries, len(inputs.input_ids) // entries)
        else:
            spans = ledger.uneven(batch.extend_lens)
            running = set(batch.decoding_reqs or ())  # in a mixed batch. The host may not know their last tokens yet.
            self._open([each for each in zip(batch.reqs, batch.prefix_lens, strict=True) if each[0] not in running])
            self._follow_states(batch)
        if len(inputs.out_cache_loc) < max(len(inputs.input_ids), len(rows)):  # the kernel would read past them
            raise ValueError("this step has fewer slots than tokens")
        step = Step(rows, inputs.seq_lens, *spans, inputs.input_ids, inputs.out_cache_loc, True, not has_drafts)
        if has_drafts:  # SGLang reuses the tensor of tokens
            self.drafts = step._replace(tokens=step.tokens.view(len(rows), -1)[:, :1].clone())
        return ledger.step(step)

    def _open(self, starts: Sequence[tuple[Req, int]]) -> None:
        """Work out from each request's own tokens what its row must hold so far."""
        rows, accounts = [], []
        for req, length in starts:
            (tags, account), row = self.implied(req, length), slots.row_of(req) or 0
            if length and self._scheduler.enable_hicache_storage:
                self.ledger.adopt(self.ledger.places(row, 0, length)[0], tags)
            if self.drills and (start := next(filter(req.rid.startswith, self.drills), None)):
                self.drills.remove(start)
                self.drilled(req)
                account[TOTAL] ^= 1
            rows.append(row)
            accounts.append(account)
        if rows:
            self.ledger.open(rows, accounts)

    def _follow_states(self, batch: Any) -> None:
        """The forward pass begins by clearing new states, and by copying those that it has found in the cache."""
        if batch.mamba_clear_indices is not None:
            self.ledger.fill(self.of_states(batch.mamba_clear_indices), CLEARED)
        if batch.mamba_cow_src_indices is not None:
            self.ledger.copy(self.of_states(batch.mamba_cow_src_indices), self.of_states(batch.mamba_cow_dst_indices))

    def _to_host(self, failed: Tensor | None, entries: int) -> tuple[Tensor, object]:
        """The worst that any rank has found. It reaches the host before the step's tokens, so nothing waits longer."""
        device = self.ledger.tags.device
        failed = torch.ones(entries, dtype=torch.int64, device=device) if failed is None else failed
        if self._group.world_size > 1:
            failed = torch.as_tensor(failed)[:entries]
            dist.all_reduce(failed, dist.ReduceOp.MAX, self._group.device_group)
        if device.type == "cpu":
            return failed, None
        on_host, event = failed.to("cpu", non_blocking=True), self._scheduler.device_module.Event()
        event.record()
        return on_host, event

    @hook(f"{slots.POOLS}:MambaPool.copy_from")
    def copy_state(self, original: Function, pool: object, source: Tensor, target: Tensor, /) -> object:
        """Let the ledger's tag follow a Mamba state into the prefix cache."""
        if self.is_on and not self._is_computing:
            self.queued.append(functools.partial(self.ledger.copy, self.of_states(source), self.of_states(target)))
        return original(pool, source, target)


class Speculation:
    def __init__(self, steps: Steps) -> None:
        self._steps = steps

    @hook(f"{_SPECULATION}.ngram_worker:NGRAMWorker.forward_batch_generation", optional=True)
    @hook(f"{_SPECULATION}.eagle_worker_v2:EAGLEWorkerV2.forward_batch_generation", optional=True)
    def speculate(self, original: Function, worker: object, batch: Any, *args: object, **kwargs: object) -> object:
        """Tag the drafts that a step has accepted, once SGLang has moved them to the front of their slots."""
        steps = self._steps
        steps.speculating, steps.drafts = batch, None
        try:
            result = original(worker, batch, *args, **kwargs)
        finally:
            steps.speculating = None
        if steps.drafts is not None:
            self._accept(steps.drafts, result)
        return result

    @on_error("tag accepted drafts", None)  # the next step then fails
    def _accept(self, drafts: Step, result: Any) -> None:
        """Each accepted token but the last is the input of the next position."""
        tokens = torch.cat([drafts.tokens, result.next_token_ids.view(len(drafts.rows), -1)[:, :-1]], 1).view(-1)
        self._steps.ledger.step(drafts._replace(counts=result.accept_lens, tokens=tokens, checks=False, tags=True))
