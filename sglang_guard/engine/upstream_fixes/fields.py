"""Finding the flaw in a scheduler's message, before SGLang acts on any of its fields."""

from __future__ import annotations

from typing import Any

import msgspec
import numpy as np

from sglang_guard.engine.compat import messages
from sglang_guard.engine.compat.messages import Message
from sglang_guard.engine.compat.protocols import Tensor
from sglang_guard.policy import fields
from sglang_guard.policy.fields import Bounds


def flaw(message: Message, bounds: Bounds, convert: bool) -> str | None:
    """The first flaw in this message, or None.

    With `convert`, a value that plainly stands for one of the right type, such as 5.0 for 5, is replaced by it.
    """
    session = getattr(message, "session_params", None)
    try:
        _typed(message, True, convert)
        sampling = _typed(message.sampling_params, False, convert)
        if session is not None:
            _typed(session, True, convert)
    except msgspec.ValidationError as error:
        return f"A field has the wrong type: {error}."
    except UnicodeError:
        return fields.NOT_UNICODE
    if isinstance(message.positional_embed_overrides, dict | list | str | int | float):
        return "positional_embed_overrides cannot be given as JSON."
    if message.lora_id is not None and bounds.adapters is not None and message.lora_id not in bounds.adapters:
        return "lora_id is not the id of a loaded adapter. Name the adapter in lora_path."
    found = _prompt_flaw(message, bounds) or fields.sampling_flaw(sampling, bounds)
    return found or (_output_flaw(message, sampling, bounds) if hasattr(message, "return_logprob") else None)


def _typed(struct: Any, optional: bool, convert: bool) -> Any:
    schema = messages.plain_fields(struct.__class__, optional)
    try:
        values = msgspec.convert(struct, schema, from_attributes=True)
    except msgspec.ValidationError:
        # A program that embeds SGLang may pass integers as keys, and NumPy's numbers, which have tolist().
        given = {name: getattr(struct, name) for name in schema.__struct_fields__}
        plain = msgspec.to_builtins(given, str_keys=True, enc_hook=lambda odd: odd.tolist())
        values = msgspec.convert(plain, schema, strict=False)
        for name in given if convert else ():
            setattr(struct, name, getattr(values, name))
    msgspec.json.encode(values)  # raises on half a surrogate pair, as hashing or compiling the text would
    return values


def _prompt_flaw(message: Message, bounds: Bounds) -> str | None:
    length = len(message.input_ids or ())
    if (embeds := getattr(message, "input_embeds", None)) is not None:
        length = len(embeds)
        if getattr(getattr(message, "session_params", None), "id", None) is not None:
            return "input_embeds cannot be used in a session."
        if not all(hasattr(row, "__len__") and len(row) == bounds.hidden_size for row in embeds):
            return f"Each row of input_embeds must have {bounds.hidden_size} numbers."
    elif message.input_ids:
        ids = np.frombuffer(message.input_ids, np.uint64)  # a negative id reads as a huge one
        if ids[ids.argmax()] >= bounds.prompt_vocabulary and not _are_placeholders(ids, message.mm_inputs, bounds):
            return fields.outside_vocabulary("The prompt", bounds.prompt_vocabulary)
    if not fields.all_below(message.multi_item_delimiter_indices or (), length):
        return "multi_item_delimiter_indices has a position outside the prompt."
    return None


def _are_placeholders(ids: Tensor, media: Any, bounds: Bounds) -> bool:
    """Whether each id outside the vocabulary stands for an image, a video or a sound that came with the prompt."""
    items = getattr(media, "mm_items", None)
    if not items:
        return False
    outside = ids >= bounds.prompt_vocabulary
    for item in items:
        if not item.offsets:
            return True  # this model finds the places later
        for first, last in item.offsets:
            outside[first : last + 1] = False
    marks = {getattr(media, name) for name in dir(media) if name.endswith("_id") and type(getattr(media, name)) is int}
    return set(ids[outside].view(np.int64).tolist()) <= marks


def _output_flaw(message: Any, sampling: fields.Sampling, bounds: Bounds) -> str | None:
    # A batch computes the top logprobs of all its requests as soon as one of them asks for logprobs.
    most = bounds.top_logprobs if message.return_logprob else bounds.vocabulary
    if (message.top_logprobs_num or 0) > most:
        return f"The number of top logprobs must be at most {most}."
    if message.return_logprob and (message.logprob_start_len or 0) < -1:
        return "logprob_start_len must be -1, or a position in the prompt."
    if message.token_ids_logprob and not fields.all_below(message.token_ids_logprob, bounds.vocabulary):
        return fields.outside_vocabulary("token_ids_logprob", bounds.vocabulary)
    if message.return_sampling_mask and bounds.sampling_mask is not None and sampling.top_k > bounds.sampling_mask:
        return f"With return_sampling_mask, top_k must be from 1 to {bounds.sampling_mask}."
    return None
