"""Keys that callers choose: the ids of requests, sessions and stored responses.

Inside a worker such a key ends in its tenant's *tag*, so two tenants who choose the same one have two keys. Callers
without an identity have no tag, and their keys stay as they are.
"""

from __future__ import annotations

import re

TAG_DIGITS = 24
_TAG = re.compile(f"~[0-9a-f]{{{TAG_DIGITS}}}$")
_NO_TAG = "0" * TAG_DIGITS


def ending(key: str, tag: str) -> str:
    """The ending of this key for the tenant with this tag.

    A caller without a tag gets one of zeros if its key looks tagged, or that key would reach another tenant's.
    """
    return f"~{tag or _NO_TAG}" if tag or _TAG.search(key) else ""


def untagged(key: str) -> str:
    return _TAG.sub("", key)
