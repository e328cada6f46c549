"""The checks of a request's values, on this release's own message, sampling parameters and handlers."""

import dataclasses
import math
from array import array
from types import SimpleNamespace

import numpy as np
import pytest

from sglang_guard.config import Settings
from sglang_guard.engine import compat
from sglang_guard.engine.compat import messages
from sglang_guard.engine.upstream_fixes import bad_values, fields
from sglang_guard.policy.fields import Bounds
from sglang_guard.policy.refusal import Refusal

BOUNDS = Bounds(vocabulary=100, prompt_vocabulary=100, hidden_size=2, top_logprobs=8, sampling_mask=4, seeded=True)


def message(ids=(5, 6), sampling=None, **values):
    params = compat.upstream("sglang.srt.sampling.sampling_params", "SamplingParams")(**sampling or {})
    params.normalize(SimpleNamespace())
    plain = {"input_text": "", "input_embeds": None, "mm_inputs": None, "token_type_ids": None, "stream": False}
    plain |= {"return_logprob": False, "logprob_start_len": -1, "top_logprobs_num": 0, "token_ids_logprob": None}
    kind = compat.upstream(messages.IO, "TokenizedGenerateReqInput")
    return kind(**plain | values, rid="made-up", input_ids=array("q", ids), sampling_params=params)


def image(offsets):
    return SimpleNamespace(mm_items=[SimpleNamespace(offsets=offsets)], im_token_id=-200)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"ids": [5, 100]}, "The prompt has"),
        ({"ids": [-1, 5]}, "The prompt has"),
        ({"ids": [1_000_001, 5, 100], "mm_inputs": image([(0, 0)])}, "The prompt has"),
        ({"token_ids_logprob": [100]}, "token_ids_logprob"),
        ({"sampling": {"stop_token_ids": [-1]}}, "stop_token_ids"),
        ({"sampling": {"logit_bias": {"100": 1}}}, "logit_bias"),
        ({"sampling": {"logit_bias": {"7": math.nan}}}, "logit_bias"),
        ({"sampling": {"logit_bias": {"7": 1e35}, "temperature": 1e-5}}, "logit_bias"),
        ({"sampling": {"sampling_seed": 2**63}}, "seed"),
        ({"sampling": {"temperature": 0, "is_normalized": True}}, "temperature"),
        ({"sampling": {"regex": ["a"]}}, "regex"),
        ({"cache_salt": "\ud800"}, "Unicode"),
        ({"lora_id": ["a"]}, "lora_id"),
        ({"return_logprob": True, "top_logprobs_num": 9}, "at most 8"),
        ({"return_logprob": True, "logprob_start_len": -2}, "logprob_start_len"),
        ({"top_logprobs_num": 101}, "at most 100"),
        ({"return_sampling_mask": True, "sampling": {"top_k": 5}}, "top_k"),
        ({"input_embeds": [[0.0, 0.0], [0.0]]}, "input_embeds"),
        ({"multi_item_delimiter_indices": [2]}, "outside the prompt"),
    ],
)
def test_a_flaw_is_named_and_the_stand_in_has_none(values, words):
    flawed = message(**values, bootstrap_room=7)
    assert words in fields.flaw(flawed, BOUNDS, convert=True)
    stand_in = messages.stand_in(flawed)
    assert (fields.flaw(stand_in, BOUNDS, convert=True), stand_in.rid, stand_in.bootstrap_room) == (None, "made-up", 7)


@pytest.mark.parametrize(
    "values",
    [
        {"ids": [0, 99]},
        {"ids": []},  # a session's turn
        {"ids": [5, 1_000_001, 1_000_001, -200], "mm_inputs": image([(1, 2)])},
        {"ids": [5, 1_000_001], "mm_inputs": image(None)},
        {"top_logprobs_num": 9},
        {"sampling": {"logit_bias": {7: 1.0}}},
        {"sampling": {"logit_bias": {"7": -math.inf}, "custom_params": {"a": {"b": [{}]}}}},
        {"sampling": {"max_new_tokens": np.int64(3), "temperature": np.float32(0.5), "ignore_eos": 1}},
    ],
)
def test_what_sglang_can_compute_has_no_flaw(values):
    assert fields.flaw(message(**values), BOUNDS, convert=True) is None


def test_a_model_may_read_tokens_that_it_cannot_write():
    assert fields.flaw(message([150]), dataclasses.replace(BOUNDS, prompt_vocabulary=200), convert=True) is None


def test_a_seed_that_is_not_used_may_be_any_integer():
    unseeded = dataclasses.replace(BOUNDS, seeded=False)
    assert fields.flaw(message(sampling={"sampling_seed": 2**64}), unseeded, convert=True) is None


@pytest.mark.parametrize(("convert", "kind"), [(True, int), (False, float)])
def test_only_an_enforcing_check_converts_a_value(convert, kind):
    loose = message(sampling={"top_k": 5.0})
    assert fields.flaw(loose, BOUNDS, convert) is None
    assert type(loose.sampling_params.top_k) is kind


@pytest.mark.parametrize(
    ("error", "plain_chat_works", "raised"),
    [(TypeError, True, Refusal), (TypeError, False, TypeError), (OSError, True, OSError)],
)
def test_a_fault_of_the_worker_is_not_blamed_on_a_chat(error, plain_chat_works, raised):
    def render(handler, request, raw_request):
        if request is odd or not plain_chat_works:
            raise error("made up")

    odd = SimpleNamespace()
    with pytest.raises(raised):
        bad_values.OpenAIRequests(Settings()).apply_template(render, None, odd, None)
