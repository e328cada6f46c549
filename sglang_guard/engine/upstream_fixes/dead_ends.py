"""Dead ends: steps at which a request's own constraints allow no token at all.

A grammar may be complete while min_new_tokens still forbids stopping, or may need a character that no token spells.
SGLang then samples from a distribution that is not a number, which ends the scheduler, or fails the request with a
500. Whether that happens depends on what the model writes, so it cannot be refused in advance.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from sglang_guard.engine import compat
from sglang_guard.engine.compat import messages
from sglang_guard.engine.compat.messages import XGRAMMAR
from sglang_guard.engine.compat.protocols import Indices, Req, Tensor
from sglang_guard.engine.hooks.patching import Function, hook, on_error
from sglang_guard.engine.hooks.rank import Rank
from sglang_guard.engine.hooks.records import attach_guard
from sglang_guard.policy import fields
from sglang_guard.policy.refusal import Cause, Refusal


@dataclass(slots=True)
class GrammarRecord:
    """On a request's matcher. It knows what else the request forbids."""

    req: Req
    allowed: Indices  # a bit for each token, as in a grammar's mask
    allowed_early: Indices  # until min_new_tokens is reached
    stuck: bool = False  # whether the last mask allowed nothing
    tokens_in_doubt: int = 0  # at the end of output_ids: SGLang may add a token there before the grammar has seen it

    def allows_nothing(self, vocab_mask: Tensor, row: int) -> bool:
        """Whether the request's other constraints forbid every token that this mask allows."""
        bits = vocab_mask.numpy()[row].view(np.uint32)
        early = len(self.req.output_ids) - self.tokens_in_doubt < self.req.sampling_params.min_new_tokens
        self.stuck = not (bits & (self.allowed_early if early else self.allowed)[: len(bits)]).any()
        return self.stuck

    def is_stuck(self, grammar: Any, matcher: Any) -> bool:
        """Work out the next mask on the CPU, as the sampler would. `grammar` is the matcher or a wrapper of it."""
        self.stuck = False
        grammar.fill_vocab_mask(matcher.allocate_vocab_mask(matcher.vocab_size, 1, "cpu"), 0)
        return self.stuck

    def was_stuck(self, matcher: Any) -> bool:
        """Whether the token that the grammar has just rejected had no alternative. Not every rank saw its mask."""
        self.tokens_in_doubt = 1
        try:
            return self.is_stuck(matcher, matcher)
        finally:
            self.tokens_in_doubt = 0


class DeadEnds:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank

    @hook(f"{XGRAMMAR}:XGrammarGrammar.fill_vocab_mask", optional=True)
    def fill_vocab_mask(self, original: Function, matcher: object, vocab_mask: Tensor, idx: int) -> None:
        """Keep the sampler alive at a step where a request's constraints allow no token."""
        original(matcher, vocab_mask, idx)
        if (watch := getattr(matcher, "_guard", None)) is not None and _may_be_stuck(watch, vocab_mask, idx):
            # The sampler may then draw any token. The grammar rejects a wrong one, on every rank.
            vocab_mask.numpy()[idx] = -1

    @hook(f"{XGRAMMAR}:XGrammarGrammar.accept_token", optional=True)
    def accept_token(self, original: Function, matcher: object, token: int) -> None:
        """Answer 400 to a request whose constraints allowed no token. Any other break of a grammar stays a 500."""
        try:
            original(matcher, token)
        except ValueError:
            if not self._end_if_stuck(matcher):
                raise

    @on_error("look for a dead end", False)
    def _end_if_stuck(self, matcher: object) -> bool:
        watch: GrammarRecord | None = getattr(matcher, "_guard", None)
        if watch is None or not watch.was_stuck(matcher):
            return False
        if compat.abort_of(watch.req) is None:
            self._rank.report(watch.req, refusal := Refusal(Cause.DEAD_END), True, watch.req.bootstrap_host)
            messages.finish_with(watch.req, refusal)
        return True


@on_error("look for a dead end", True)
def _may_be_stuck(watch: GrammarRecord, vocab_mask: object, row: int) -> bool:
    return watch.allows_nothing(vocab_mask, row)


def _all_but(banned: set[int], vocabulary: int) -> Indices:
    """A mask of all tokens but these. It is made once, so that a step costs the same however many are banned."""
    allowed = np.ones(-(-vocabulary // 32) * 32, bool)
    allowed[list(banned)] = False
    return np.packbits(allowed, bitorder="little").view(np.uint32)


def is_constrained(req: Req) -> bool:
    return bool(req.grammar is not None or req.sampling_params.logit_bias or req.sampling_params.min_new_tokens)


def cannot_begin(req: Req, vocabulary: int, keep_watching: bool) -> bool:
    """Whether the first token is a dead end already."""
    sampling = req.sampling_params
    early = fields.banned(sampling, messages.stop_ids(req) if sampling.min_new_tokens else ())
    early = {token for token in early if 0 <= token < vocabulary}
    if (matcher := messages.xgrammar_of(req)) is None:
        return len(early) >= vocabulary
    size = max(vocabulary, matcher.vocab_size)
    attach_guard(matcher, watch := GrammarRecord(req, _all_but(fields.banned(sampling), size), _all_but(early, size)))
    try:
        return sampling.max_new_tokens != 0 and watch.is_stuck(req.grammar, matcher)
    finally:
        attach_guard(matcher, watch if keep_watching else None)
