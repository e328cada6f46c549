"""The message in which a front end gives a scheduler one request, and the types that this release declares for it."""

from __future__ import annotations

import functools
import types
import typing
from array import array
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, Protocol

import msgspec

from sglang_guard.engine import compat
from sglang_guard.engine.compat.protocols import Req
from sglang_guard.policy.capacity import Role
from sglang_guard.policy.fields import Bounds
from sglang_guard.policy.refusal import Refusal

IO = "sglang.srt.managers.io_struct"
XGRAMMAR = "sglang.srt.constrained.xgrammar_backend"
LOGPROBS = "sglang.srt.layers.logprob_processor"
OPENAI = "sglang.srt.entrypoints.openai"
HEALTH_CHECK_ID = "HEALTH_CHECK"

_CONTAINERS = (typing.Union, types.UnionType, list, set, dict)
# These fields are as long as the prompt, which makes a check slow, or hold any value whatever their declared type.
_UNCHECKED = ("input_text", "input_embeds", "token_type_ids", "custom_params")
_NEEDED_FOR_AN_ANSWER = ("rid", "http_worker_ipc", "time_stats", "stream", "routed_dp_rank")
_MEDIA = ("image_data", "video_data", "audio_data")
_PAIRING = ("bootstrap_host", "bootstrap_port", "bootstrap_room")
_NO_LOGPROBS = {"return_logprob": False, "logprob_start_len": -1, "top_logprobs_num": 0}


class Message(Protocol):
    """A TokenizedGenerateReqInput. An embedding's message has only these of its fields."""

    input_ids: array[int] | None
    lora_id: str | None
    mm_inputs: Any
    sampling_params: Any
    positional_embed_overrides: object
    multi_item_delimiter_indices: list[int] | None


def bounds(scheduler: Any, role: Role) -> Bounds:
    model = scheduler.model_config
    readable = max(model.vocab_size, getattr(model.hf_text_config, "vocab_size", None) or 0)
    top_logprobs, mask = model.vocab_size, None
    if role is not Role.ORDINARY:
        row = scheduler.disagg_metadata_buffers
        top_logprobs = min(top_logprobs, row.output_top_logprobs_val.shape[1])
        mask = row.output_token_sampling_mask_idx.shape[1] if row.enable_sampling_mask else None
    seeded = compat.upstream("sglang.srt.runtime_context", "get_exec")().deterministic.enable_deterministic_inference
    return Bounds(model.vocab_size, readable, model.hidden_size, top_logprobs, mask, bool(seeded), adapters(scheduler))


def adapters(scheduler: Any) -> Mapping[str, Any] | None:
    """SGLang's own table of the loaded LoRA adapters, by id. None on a server without LoRA, which ignores the id."""
    return scheduler.tp_worker.model_runner.lora_manager.lora_refs if scheduler.enable_lora else None


@functools.cache
def plain_fields(struct: type[msgspec.Struct], optional: bool) -> type[msgspec.Struct]:
    """A schema of the struct's numbers, flags, strings and collections of them. SGLang itself checks none."""
    fields = [field for field in msgspec.structs.fields(struct) if field.name not in _UNCHECKED]
    kinds = {field.name: field.type for field in fields if _is_plain(field.type)}
    return msgspec.defstruct("Fields", [(name, kind | None if optional else kind) for name, kind in kinds.items()])


def _is_plain(kind: object) -> bool:
    if typing.get_origin(kind) in _CONTAINERS:
        return bool(typing.get_args(kind)) and all(map(_is_plain, typing.get_args(kind)))
    return typing.get_origin(kind) is typing.Literal or kind in (bool, int, float, str, type(None))


def stand_in(message: Any) -> Any:
    """A harmless request with the same id and room, which SGLang can take in and answer in place of this one."""
    sampling = type(message.sampling_params)(max_new_tokens=1)
    sampling.normalize(None)
    values = {field.name: _NO_LOGPROBS.get(field.name) for field in msgspec.structs.fields(message) if field.required}
    values |= {name: getattr(message, name) for name in _NEEDED_FOR_AN_ANSWER + _PAIRING if hasattr(message, name)}
    return type(message)(**values | {"input_ids": array("q", [0]), "sampling_params": sampling})


def room_for_prompt(manager: Any, obj: Any) -> int:
    """What a tokenizer's limit leaves for the prompt beside the new tokens. From 1.0.1 the pool bounds it."""
    total, new_tokens = (
        getattr(manager, "max_req_len", None) or manager.context_len,
        obj.sampling_params.get("max_new_tokens"),
    )
    return int(total - manager.num_reserved_tokens - (new_tokens if isinstance(new_tokens, int) else 0))


def media_fields(obj: object) -> list[Any]:
    """The images, video and audio of a request in a front end."""
    return [value for name in _MEDIA if (value := getattr(obj, name, None)) is not None]


def release_media(message: Message) -> None:
    """Give back the front end's GPU memory that holds the media of a message that SGLang will never see."""
    for item in getattr(message.mm_inputs, "mm_items", None) or ():
        getattr(item, "release_transport_proxies", lambda: None)()


def names_no_prefill_rank(scheduler: Any, req: Any) -> bool:
    """Whether a request on decode asks for a data-parallel rank that its prefill lacks. Known after first contact."""
    if req.disagg_prefill_dp_rank is None:
        return False
    prefills = scheduler.disagg_decode_prealloc_queue.kv_manager.prefill_info_table
    prefill = prefills.get(compat.upstream(compat.DECODE, "_bootstrap_addr")(req))
    return prefill is not None and not 0 <= req.disagg_prefill_dp_rank < prefill.dp_size


def decodes_one_by_one(scheduler: Any) -> bool:
    return bool(scheduler.spec_algorithm.is_none() and getattr(scheduler, "dllm_config", None) is None)


def stop_ids(req: Any) -> set[int]:
    """The tokens that min_new_tokens rules out."""
    tokenizer = req.tokenizer
    own = [*(getattr(tokenizer, "additional_stop_token_ids", None) or ()), getattr(tokenizer, "eos_token_id", None)]
    tokens = (*(req.sampling_params.stop_token_ids or ()), *(req.eos_token_ids or ()), *own)
    return {token for token in tokens if token is not None}


def xgrammar_of(req: Req) -> Any:
    """The request's matcher if XGrammar made it. With a reasoning parser, SGLang wraps it in another object."""
    grammar = getattr(req, "grammar", None)
    inner = getattr(grammar, "grammar", grammar)
    kind = (
        inner is not None and compat.has(XGRAMMAR, "XGrammarGrammar") and compat.upstream(XGRAMMAR, "XGrammarGrammar")
    )
    return inner if kind and isinstance(inner, kind) else None


def finish_with(req: Req, refusal: Refusal) -> None:
    """SGLang ends the request when its current step is over, or when it next looks for finished ones."""
    abort = compat.upstream(compat.SCHEDULER, "FINISH_ABORT")
    req.to_finish = abort(str(refusal), HTTPStatus(refusal.status_code), refusal.cause.label)
