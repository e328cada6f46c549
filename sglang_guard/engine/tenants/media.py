"""The hashes that stand for images, video and audio in SGLang's caches. Before 1.0.1, two media can share one.

SGLang then takes a caller's own hash for the identity of the media. Without one it hashes their values, but not their
shape. It keeps the encoder's output under that hash, in a cache that knows no namespace.
"""

from __future__ import annotations

from typing import Any

from xxhash import xxh3_64_intdigest

from sglang_guard.engine.compat.messages import media_fields
from sglang_guard.engine.hooks.patching import Function, hook

BATCH = "sglang.srt.managers.schedule_batch"
_SHAPES = ("grid_thw", "grid_hws", "_sizes", "_shapes", "second_per_grid_ts")  # the ends of the processors' names
_NAMES = ("hash", "pad_value")  # in media that the caller has preprocessed


def drop_hashes(request: object) -> None:
    """Drop the hashes that a caller has given for its media, so that SGLang hashes the content."""
    if hasattr(request, "mm_hashes"):
        request.mm_hashes = None
    items = media_fields(request)
    while items:
        item = items.pop()
        if isinstance(item, list):
            items += item
        elif isinstance(item, dict):
            for name in _NAMES:
                item.pop(name, None)


class MediaShapes:
    @hook(f"{BATCH}:MultimodalDataItem.set_pad_value", optional=True, fixed_in="1.0.1")
    def set_pad_value(self, original: Function, item: Any) -> None:
        """Add an image's or video's shape to its hash, since it may have the same patches as a wider one."""
        is_new = item.hash is None and item.pad_value is None and not hasattr(item, "identity")
        original(item)
        if is_new and item.hash is not None and (shapes := _shapes(item.model_specific_data or {})):
            item.hash, item.pad_value = xxh3_64_intdigest(repr((item.hash, shapes)).encode()), None
            original(item)


def _shapes(data: dict[str, Any]) -> list[object]:
    found = (data[name] for name in sorted(data) if name.endswith(_SHAPES))
    return [value.tolist() if hasattr(value, "tolist") else value for value in found]
