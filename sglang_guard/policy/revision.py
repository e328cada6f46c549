"""The settings that can change while a worker runs, as they travel between its processes."""

from __future__ import annotations

import hashlib
from typing import Any

from pydantic import BaseModel

from sglang_guard.config import LIVE, Settings
from sglang_guard.policy.identity import Identifier


class Revision(BaseModel, frozen=True):
    number: int = 0  # 0 is what the worker started with
    values: dict[str, Any] = {}
    broken_files: list[str] = []  # the tenants' files that cannot be used, by setting; their old contents stay in force

    @classmethod
    def of(cls, number: int, settings: Settings) -> Revision:
        return cls(number=number, values=settings.model_dump(include=set(LIVE)))

    def applied_to(self, settings: Settings) -> Settings:
        return settings.model_copy(update=self.values)


def fingerprint(identifier: Identifier) -> str:
    """Equal where the same signing keys, groups and revoked names are in force.

    A guess at one of them can be tested only together with all the others, and each test costs a run of scrypt.
    The tenant secret has no part in it, because it is optional and workers may differ in it.
    """
    lists = sorted(set(identifier.signing_keys)), sorted(identifier.groups.items()), sorted(identifier.revoked)
    if not any(lists):
        return "none"
    content = hashlib.sha256(repr(lists).encode()).digest()
    return hashlib.scrypt(content, salt=b"sglang-guard tenant files", n=2**14, r=8, p=1, dklen=4).hex()
