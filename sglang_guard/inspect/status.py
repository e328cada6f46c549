"""A guarded worker's account of itself, from /guard/status or its log."""

from __future__ import annotations

import enum
import hmac
from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

PATH = "/guard/status"
TENANT_HEADER = "x-request-id-tenant"  # which both routers pass on
SALT = "cache_salt"


class State(str, enum.Enum):
    ACTIVE = "active"
    OBSERVING = "observing"
    OFF = "off"
    UNAVAILABLE = "unavailable"
    # No worker says these; we conclude them.
    UNCONFIRMED = "unconfirmed"
    IDLE = "not needed"

    @classmethod
    def _missing_(cls, value: object) -> State:
        return cls.UNCONFIRMED  # a state that a later version has added


class Protection(BaseModel):
    state: State
    reason: str = ""


class Settings(BaseModel):
    pool: str = "fail"
    receipts: str = "require"
    weights_name: str = ""
    allow_fake_transfer: bool = False
    tenant_source: str = "none"
    tenant_missing: str = "isolate"
    tenant_signing_key_file: str | None = None
    tenant_groups_file: str | None = None
    drills: bool = False


class Process(BaseModel):
    hooks: list[str]


class Status(BaseModel):
    version: str
    role: Literal["prefill", "decode", "ordinary"]
    settings: Settings
    pool_tokens: int
    context_tokens: int
    input_limit_tokens: int
    protections: dict[str, Protection] = Field(min_length=1)
    # A log has none of these.
    format: int | None = 1  # of what the legs send each other; a status of the first format does not name it
    weights: str | None = None
    capacity_tokens: int | None = None
    kv_layout: str | None = None
    front_end: str | None = None
    port: int = 0
    has_api_key: bool | None = None
    ownership: dict[str, object] = {}
    processes: list[Process] = []
    settings_problem: str | None = None
    tenant_fingerprints: list[str] = []
    tenants_seen: str | None = None  # none, one or several, of late

    @classmethod
    def read(cls, fields: object) -> Status | None:
        """None unless the fields are whole."""
        try:
            return cls.model_validate(fields)
        except ValidationError:
            return None

    @property
    def is_hooked(self) -> bool:
        return bool(self.processes) and all(process.hooks for process in self.processes)

    @property
    def tenant_carrier(self) -> str:
        """The header by which a gateway names a tenant to this worker, or SALT. Empty if nothing can."""
        source = self.settings.tenant_source
        if source == "none" or self.front_end == "grpc":
            return ""
        if source == "auto":
            return SALT if self.front_end in ("rust", "dynamo") else TENANT_HEADER
        return SALT if source == "cache-salt" else source.removeprefix("header:")

    def naming(self, tenant: str, signing_key: str) -> tuple[dict[str, str], dict[str, str]]:
        """The headers and the body's fields that name this tenant, as the worker's gateway would."""
        if signing_key and self.settings.tenant_signing_key_file:
            tenant += f".{hmac.digest(signing_key.encode(), tenant.encode(), 'sha256').hex()}"
        carrier = self.tenant_carrier
        named = {carrier: f"Bearer {tenant}" if carrier == "authorization" else tenant} if carrier else {}
        return ({}, named) if carrier == SALT else (named, {})

    def state(self, name: str) -> State:
        return self.protections[name].state if name in self.protections else State.OFF

    def beside(self, other_leg: Sequence[Status | None]) -> Status:
        """This status, less what the other leg's workers keep from working. None stands for one without the guard.

        A decode learns of a prefill only from a hand-off, so it may not know yet.
        """
        protections = dict(self.protections)
        peers = [peer if peer and len({peer.format, self.format} - {None}) < 2 else None for peer in other_leg]
        if self.state("kv_digest") is State.ACTIVE:
            protections["kv_digest"] = self._digest_beside(peers)
        if self.role == "decode" and self.state("hold_pages") is State.ACTIVE:
            protections["hold_pages"] = self._holds_beside(peers)
        return self.model_copy(update={"protections": protections})

    def _holds_beside(self, prefills: Sequence[Status | None]) -> Protection:
        if _lacks(prefills, "hold_pages"):
            lack = "does not confirm that it has stopped writing"
        elif self.has_api_key is False and any(prefill and prefill.has_api_key for prefill in prefills):
            lack = "has an --api-key that this worker lacks"
        else:
            return self.protections["hold_pages"]
        return Protection(state=State.UNAVAILABLE, reason=f"A prefill {lack}, so its holds end by time-out.")

    def _digest_beside(self, other_leg: Sequence[Status | None]) -> Protection:
        layouts = {status.kv_layout for status in (self, *other_leg) if status}
        if len(layouts - {None}) > 1:
            return Protection(state=State.UNAVAILABLE, reason="Prefill and decode lay out their KV bytes differently.")
        if _lacks(other_leg, "kv_digest"):
            return Protection(state=State.UNAVAILABLE, reason="A worker of the other leg has no usable digest.")
        if None in layouts or not other_leg:
            return Protection(state=State.UNCONFIRMED, reason="Only the URLs of both legs show their KV layouts.")
        return self.protections["kv_digest"]


def _lacks(workers: Sequence[Status | None], name: str) -> bool:
    return any(worker is None or worker.state(name) in (State.OFF, State.UNAVAILABLE) for worker in workers)
