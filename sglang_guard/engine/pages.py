"""The protections of the KV bytes: which of them this scheduler gets."""

from __future__ import annotations

from typing import Any

from sglang_guard.engine.patching import Patch


def prepare(scheduler: Any) -> list[Patch]:
    """Hook what the settings ask for, and return the patches."""
    return []
