"""Every setting and its values. A new field gets its flag, variable, key in the file and help text from here."""

import difflib
import re
from collections.abc import Collection
from typing import Annotated, Literal, get_args, get_origin

from pydantic import BaseModel, Field, ValidationInfo, field_validator

from sglang_guard import ports

Mode = Literal["enforce", "observe"]
Check = Literal["pool", "admission", "receipt", "skip", "kv_digest", "write_check", "ownership"]
CHECKS: tuple[Check, ...] = get_args(Check)
_STORED_AS = {"digest": "kv_digest", "write": "write_check"}  # in settings and chart values of format 1
LIVE = ("mode", "checks", "receipts", "tenant_missing")  # what --guard-watch can change
ON = ("on", "true", "yes", "1")
ON_OR_OFF = (*ON, "off", "false", "no", "0")


class Settings(BaseModel, frozen=True, extra="forbid"):
    """None of these is a secret, so /guard/status shows them all. A field's title names its value in the help."""

    mode: Mode = Field(default="enforce", description="observe counts and logs what enforce would refuse.")
    pool: Literal["fail", "clamp", "warn"] = Field(
        default="fail",
        description="When the KV pool is below the context: exit; serve and advertise the real limit; "
        "or serve and advertise the context.",
    )
    receipts: Literal["require", "optional"] = Field(
        default="require", description="optional lets decode accept hand-offs from a prefill without the guard."
    )
    weights_name: str = Field(
        default="",
        title="NAME",
        description="Legs with the same name count as having the same weights, such as two quantisations of one model.",
    )
    checks: dict[Check, Mode] = Field(
        default={}, title="CHECK=MODE,...", description=f"The mode of single checks. Checks: {', '.join(CHECKS)}."
    )
    allow_fake_transfer: bool = Field(
        default=False, description="For benchmarks only: allow the fake back end, and requests for it."
    )
    status_port: int = Field(
        default=0,
        title="PORT",
        description="Where the guard serves its routes if SGLang's Python HTTP server is absent. "
        f"Default: the worker's port plus {ports.STATUS_OFFSET}.",
    )
    watch: bool = Field(
        default=False, description="Follow changes of the modes in the settings file, and of the tenants' files."
    )
    drills: bool = Field(default=False, description="Let a drill with the admin key have a write of its own withheld.")
    hold_pages: bool = Field(
        default=True, description="Keep an ended request's pages out of use while prefill may still write them."
    )
    held_percent: int = Field(
        default=25,
        title="N",
        description="The share of the pool that holds may occupy before an overdue prefill gets 503.",
    )
    hold_until: Literal["lease", "confirmed"] = Field(
        default="lease",
        description="Without prefill's confirmation a hold ends after its lease has run out, or lasts without limit.",
    )
    write_check: bool = Field(
        default=True, description="Mark KV memory before a copy into it, and refuse the request if a mark is left."
    )
    ownership: bool = Field(
        default=True, description="Check before each forward pass that its slots hold the request's own KV."
    )
    scrub: bool = Field(default=False, description="Zero decode's pages before their addresses go to prefill.")
    kv_digest: bool = Field(
        default=False, description="Compare a digest of the KV bytes before the first token. Set it on both legs."
    )
    tenant_source: str = Field(
        default="auto",
        title="{auto,none,authorization,cache-salt,header:NAME}",
        description="What names a tenant. With auto, every identity does. With none, all share one cache.",
    )
    tenant_secret_file: str = Field(default="", title="FILE", description="A secret for namespaces and pseudonyms.")
    tenant_groups_file: str = Field(default="", title="FILE", description="Groups hashed credentials into tenants.")
    tenant_signing_key_file: str = Field(
        default="", title="FILE", description="The key with which the gateway signs the tenant header."
    )
    tenant_revoked_file: str = Field(
        default="", title="FILE", description="Tenants whose signed names are no longer accepted."
    )
    tenant_missing: Literal["isolate", "reject"] = Field(
        default="isolate", description="A request without a tenant is kept apart, or gets 400."
    )
    public_prefix: tuple[Annotated[str, Field(min_length=1)], ...] = Field(
        default=(), title="FILE", description="A prefix that all tenants may share. Repeatable."
    )

    def enforces(self, check: Check) -> bool:
        if check not in CHECKS:
            raise ValueError(unknown("check", check, CHECKS))
        return self.checks.get(check, self.mode) == "enforce"

    def fixed_differences(self, other: "Settings") -> list[str]:
        """The settings that differ, and that only a restart can change."""
        return [name for name, value in self if name not in LIVE and value != getattr(other, name)]

    @field_validator("*", mode="before")
    @classmethod
    def _read_text(cls, value: object, info: ValidationInfo) -> object:
        """Read a value as people type it: in any case, and one item where a list may stand."""
        kind = cls.model_fields[str(info.field_name)].annotation
        if not isinstance(value, str):
            if isinstance(value, list | dict) and get_origin(kind) not in (tuple, dict):
                raise ValueError("expected a single value")
            return value
        if get_origin(kind) is Literal:
            return one_of("value", value, get_args(kind))
        if kind is bool:
            return one_of("value", value, ON_OR_OFF) in ON
        return [value] if get_origin(kind) is tuple else value

    @field_validator("checks", mode="before")
    @classmethod
    def _read_checks(cls, value: object) -> dict[str, str]:
        if isinstance(value, str):
            value = dict(pair.partition("=")[::2] for pair in value.split(",") if pair.strip())
        if not isinstance(value, dict) or not all(isinstance(mode, str) for mode in value.values()):
            raise ValueError("expected a mode for each check, such as 'receipt: observe'")
        named = {_STORED_AS.get(check.strip().lower(), str(check)): mode for check, mode in value.items()}
        return {one_of("check", check, CHECKS): one_of("mode", mode, get_args(Mode)) for check, mode in named.items()}

    @field_validator("held_percent", mode="before")
    @classmethod
    def _read_percent(cls, value: object) -> int:
        if not (isinstance(value, str | int) and (found := re.fullmatch(r"\s*(100|[1-9]\d?) ?%?\s*", str(value)))):
            raise ValueError("expected a whole number from 1 to 100")
        return int(found[1])

    @field_validator("status_port", mode="before")
    @classmethod
    def _read_port(cls, value: object) -> int:
        if not (re.fullmatch(r"\s*\d{1,5}\s*", str(value), re.ASCII) and int(str(value)) < 65536):
            raise ValueError("expected a port from 1 to 65535, or 0 for the default")
        return int(str(value))

    @field_validator("tenant_source")
    @classmethod
    def _read_tenant_source(cls, text: str) -> str:
        kind, _, header = (part.strip() for part in text.lower().partition(":"))
        if kind != "header":
            return one_of("value", text, ("auto", "none", "authorization", "cache-salt", "header:NAME"))
        if not re.fullmatch(r"[a-z0-9!#$%&'*+.^_`|~-]{1,128}", header):
            raise ValueError(f"expected header:NAME with the name of an HTTP header, not {text[:80]!r}")
        return f"header:{header}"


def one_of(what: str, text: str, choices: Collection[str]) -> str:
    if (word := text.strip().lower()) not in choices:
        raise ValueError(f"{unknown(what, word, choices)} (of {', '.join(choices)})")
    return word


def unknown(what: str, given: str, valid: Collection[str]) -> str:
    (nearest,) = difflib.get_close_matches(given[:80], valid, n=1, cutoff=0)
    return f"unknown {what} {given[:80]!r}" + (f"; the nearest valid one is {nearest!r}" if given else "")
