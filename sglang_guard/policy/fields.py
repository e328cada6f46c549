"""Values in a request that SGLang lets in and then cannot compute with. Each would end the scheduler for everyone.

A flaw is a sentence for the client. It names a field and a limit, and never quotes the request.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol

NOT_UNICODE = "A field holds text that is not valid Unicode."
MAX_SAMPLES = 10_000  # SGLang copies a request for each sample before it checks anything
_FLOAT32_MAX = 3.4e38
_LARGEST_SCORE = 1e38  # a logit may be scaled or biased up to here, and the softmax stays finite
_LARGEST_LOGIT = 1e4
_GREEDY_BELOW = 1e-6  # SGLang turns a lower temperature into top_k = 1


@dataclass(frozen=True)
class Bounds:
    """What one worker can take."""

    vocabulary: int  # the tokens that the model can write
    prompt_vocabulary: int  # the tokens that it can read: a model that writes images may read more
    hidden_size: int
    top_logprobs: int  # what the hand-off's metadata row holds, or else the vocabulary
    sampling_mask: int | None  # the same for return_sampling_mask, if the row has room for one
    seeded: bool  # whether sampling_seed is used
    adapters: Collection[str] | None = None  # the ids of the LoRA adapters that are loaded now, if it serves any


class Sampling(Protocol):
    temperature: float
    top_k: int
    repetition_penalty: float
    min_new_tokens: int
    sampling_seed: int | None
    stop_token_ids: Collection[int] | None
    logit_bias: Mapping[str, float] | None


def outside_vocabulary(field: str, size: int) -> str:
    return f"{field} has a token id outside the vocabulary, whose ids run from 0 to {size - 1}."


def all_below(values: Collection[int], limit: int) -> bool:
    return not values or (min(values) >= 0 and max(values) < limit)


def sampling_flaw(sampling: Sampling, bounds: Bounds) -> str | None:
    if not _GREEDY_BELOW <= sampling.temperature <= _FLOAT32_MAX:
        return "temperature is too small or too large to divide by."
    if not sampling.repetition_penalty * min(sampling.temperature, 1) >= _LARGEST_LOGIT / _LARGEST_SCORE:
        return "repetition_penalty is too small to divide by."
    if not 0 < sampling.top_k < 2**31:
        return "top_k must be -1, or from 1 to 2**31 - 1."
    if bounds.seeded and not -(2**63) <= (sampling.sampling_seed or 0) < 2**63:
        return "The seed must fit in a signed 64-bit integer."
    # Harmless alone, but fatal in a batch with any request that has min_new_tokens.
    if sampling.stop_token_ids and not all_below(sampling.stop_token_ids, bounds.vocabulary):
        return outside_vocabulary("stop_token_ids", bounds.vocabulary)
    return _bias_flaw(sampling, sampling.logit_bias, bounds) if sampling.logit_bias else None


def _bias_flaw(sampling: Sampling, biases: Mapping[str, float], bounds: Bounds) -> str | None:
    try:
        ids = [int(key) for key in biases]
    except ValueError:
        return "The keys of logit_bias must be token ids."
    if not all_below(ids, bounds.vocabulary):
        return outside_vocabulary("logit_bias", bounds.vocabulary)
    largest = _LARGEST_SCORE * min(sampling.temperature, 1)
    if not all(bias == -math.inf or -_FLOAT32_MAX <= bias <= largest for bias in biases.values()):
        return "logit_bias has a value that is too large, or is not a number."
    return None


def banned(sampling: Sampling, stop_ids: Iterable[int] = ()) -> set[int]:
    """The tokens that logit_bias makes impossible, together with `stop_ids`."""
    lowest = -_LARGEST_SCORE * min(sampling.temperature, 1)
    return {*stop_ids, *(int(key) for key, bias in (sampling.logit_bias or {}).items() if bias < lowest)}


def sample_count_flaw(sampling_params: object) -> str | None:
    """Look at `n` as the client sent it: in one object, or in one for each prompt."""
    for params in sampling_params if isinstance(sampling_params, list) else [sampling_params]:
        count = params.get("n") if isinstance(params, dict) else None
        if isinstance(count, int) and count > MAX_SAMPLES:
            return f"n must be at most {MAX_SAMPLES}."
    return None


def label_flaw(labels: Mapping[str, object], allowed: Collection[str]) -> str | None:
    """The tokenizer hands custom_labels to Prometheus as they are, and ends if that raises."""
    if not all(name in allowed for name in labels):
        return "custom_labels has a name that --tokenizer-metrics-allowed-custom-labels does not list."
    if any("\ud800" <= character <= "\udfff" for value in labels.values() for character in str(value)):
        return NOT_UNICODE
    return None
