"""The hashes by which a caller can name its images, video and audio.

Before 1.0.1 SGLang takes a caller's hash for the identity of the media, and keeps the encoder's output under it in a
cache that knows no namespace. Without one it hashes the content.
"""

from __future__ import annotations

_MEDIA = ("image_data", "video_data", "audio_data")
_NAMES = ("hash", "pad_value")  # in media that the caller has preprocessed


def drop_hashes(request: object) -> None:
    if hasattr(request, "mm_hashes"):
        request.mm_hashes = None
    items = [getattr(request, field, None) for field in _MEDIA]
    while items:
        item = items.pop()
        if isinstance(item, list):
            items += item
        elif isinstance(item, dict):
            for name in _NAMES:
                item.pop(name, None)
