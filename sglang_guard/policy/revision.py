"""The settings that can change while a worker runs, as they travel between its processes."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel

from sglang_guard.config import LIVE, Settings


class Revision(BaseModel, frozen=True):
    number: int = 0  # 0 is what the worker started with
    values: dict[str, Any] = {}

    @classmethod
    def of(cls, number: int, settings: Settings) -> Revision:
        return cls(number=number, values=settings.model_dump(include=set(LIVE)))

    def applied_to(self, settings: Settings) -> Settings:
        return settings.model_copy(update=self.values)
