"""What decides a prompt's KV besides its tokens: embeddings that the client gave, and images, video and audio."""

from __future__ import annotations

from typing import Any

import msgspec
from xxhash import xxh3_64, xxh3_64_intdigest

from sglang_guard.engine.compat.messages import media_fields
from sglang_guard.engine.compat.protocols import Req
from sglang_guard.policy import receipt


def embeddings(req: Req) -> int:
    """A hash of the embeddings that the client gave, or zero for a request that has only tokens."""
    rows, overrides, types = req.input_embeds, req.positional_embed_overrides, req.token_type_ids
    if rows is None and overrides is None and types is None:
        return 0
    given = [rows, types, overrides and [overrides.positions, overrides.embeds]]
    return xxh3_64_intdigest(msgspec.msgpack.encode(given, enc_hook=_numbers))


def _numbers(array: Any) -> object:
    return array.tolist()


def media_as_sent(obj: object) -> int:
    """In a tokenizer: a hash of the media's bytes or URLs. Unknown if there are none, or they are a program's objects.

    Both legs get the same bytes, while the decoded media can differ with the device and the libraries. Media that are
    named by a URL are therefore compared only by that URL.
    """
    if not (items := media_fields(obj)):
        return receipt.UNKNOWN
    state, found = xxh3_64(), False
    while items:
        item = items.pop()
        item = item.get("url", item) if isinstance(item, dict) else getattr(item, "url", item)
        if isinstance(item, list | tuple):
            items += item
        elif isinstance(item, str | bytes):
            found = True
            state.update(b"%d:" % len(item))
            state.update(item.encode(errors="surrogatepass") if isinstance(item, str) else item)
        elif item is not None:
            return receipt.UNKNOWN
    return receipt.short_hash(state.digest()) if found else receipt.UNKNOWN


def media_as_processed(req: Req) -> int:
    """In a scheduler: a hash of SGLang's own hashes of the media, for a front end that gives no media_as_sent()."""
    hashes = [item.hash for item in req.multimodal_inputs.mm_items] if req.multimodal_inputs is not None else []
    return receipt.short_hash(repr(hashes).encode()) if hashes and None not in hashes else receipt.UNKNOWN
