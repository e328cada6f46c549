"""Dead ends: steps at which a request's own constraints allow no token at all.

A grammar may be complete while min_new_tokens still forbids stopping, or may need a character that no token spells.
SGLang then samples from a distribution that is not a number, which ends the scheduler, or fails the request with a
500. Whether that happens depends on what the model writes, so it cannot be refused in advance.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from sglang_guard.engine.compat import messages
from sglang_guard.engine.hooks.records import attach_guard
from sglang_guard.policy import fields


@dataclass(slots=True)
class GrammarRecord:
    """On a request's matcher. It knows what else the request forbids."""

    req: Any
    banned: set[int]
    banned_early: set[int]  # until min_new_tokens is reached
    stuck: bool = False  # whether the last mask allowed nothing
    tokens_in_doubt: int = 0  # at the end of output_ids: SGLang may add a token there before the grammar has seen it

    def allows_nothing(self, vocab_mask: Any, row: int) -> bool:
        """Whether the request's other constraints forbid every token that this mask allows."""
        bits = vocab_mask.numpy()[row].view(np.uint32)
        early = len(self.req.output_ids) - self.tokens_in_doubt < self.req.sampling_params.min_new_tokens
        allowed = bits
        if banned := self.banned_early if early else self.banned:
            allowed = bits.copy()
            for token in banned:
                allowed[token >> 5] &= 0xFFFFFFFF ^ (1 << (token & 31))
        self.stuck = not allowed[allowed.argmax()]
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


def record_of(matcher: object) -> GrammarRecord | None:
    return getattr(matcher, "_guard", None)


def is_constrained(req: Any) -> bool:
    return bool(req.grammar is not None or req.sampling_params.logit_bias or req.sampling_params.min_new_tokens)


def cannot_begin(req: Any, vocabulary: int, keep_watching: bool) -> bool:
    """Whether the first token is a dead end already."""
    sampling = req.sampling_params
    early = fields.banned(sampling, messages.stop_ids(req) if sampling.min_new_tokens else ())
    early = {token for token in early if 0 <= token < vocabulary}
    if (matcher := messages.xgrammar_of(req)) is None:
        return len(early) >= vocabulary
    attach_guard(matcher, watch := GrammarRecord(req, fields.banned(sampling), early))
    try:
        return sampling.max_new_tokens != 0 and watch.is_stuck(req.grammar, matcher)
    finally:
        attach_guard(matcher, watch if keep_watching else None)
