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

    mode: Mode = Field(
        default="enforce",
        description="observe counts and logs what enforce would refuse, and refuses nothing, so the leak remains "
        "possible. A short pool is then only a warning. The mode does not affect held pages, scrub or the tenants' "
        "separate caches.",
    )
    pool: Literal["fail", "clamp", "warn"] = Field(
        default="fail",
        description="What to do if the KV pool cannot hold the context: fail exits and names the flags that fix it, "
        "clamp serves and advertises the real limit in /v1/models, and warn serves and advertises the context.",
    )
    receipts: Literal["require", "optional"] = Field(
        default="require",
        description="optional lets decode accept a hand-off without a receipt, or with one of another format, as "
        "from a prefill without the guard. It is counted as unverified. Any other receipt is still judged.",
    )
    weights_name: str = Field(
        default="",
        title="NAME",
        description="Legs with the same name and weight_version count as having the same weights, such as two "
        "quantisations of one model. By default the contents of the weights are compared.",
    )
    checks: dict[Check, Mode] = Field(
        default={},
        title="CHECK=MODE,...",
        description=f"Overrides --guard-mode for single checks, as in receipt=observe. Checks: {', '.join(CHECKS)}.",
    )
    allow_fake_transfer: bool = Field(
        default=False,
        description="For benchmarks without real tenants: allow --disaggregation-transfer-backend fake, and requests "
        "that skip the transfer.",
    )
    status_port: int = Field(
        default=0,
        title="PORT",
        description="The port of the guard's own status server, which runs with the Rust front end, gRPC mode and "
        f"Dynamo. Default: 0, which means the worker's port plus {ports.STATUS_OFFSET}.",
    )
    watch: bool = Field(
        default=False,
        description="Follow the settings file and the tenants' signing keys, groups and revoked names while the "
        "worker runs. Of the settings, mode, checks, receipts and tenant_missing can change. A flag or a variable "
        "still wins, so put them in the file alone. A change is in force within 15 s.",
    )
    drills: bool = Field(
        default=False,
        description="Let a drill that has the --admin-api-key make a request of its own fail: prefill withholds one "
        "of its writes, or the ownership check rejects it.",
    )
    hold_pages: bool = Field(
        default=True,
        description="Keep an ended request's pages out of use while prefill may still write them. Both legs take part.",
    )
    held_percent: int = Field(
        default=25,
        title="N",
        description="The share of decode's pool, from 1 to 100, that held pages may occupy. Beyond it, requests for "
        "a prefill that does not confirm that it has stopped writing get 503.",
    )
    hold_until: Literal["lease", "confirmed"] = Field(
        default="lease",
        description="When a hold ends if prefill never confirms: lease ends it after prefill's lease has run out, "
        "and confirmed keeps it until an operator calls /guard/release.",
    )
    write_check: bool = Field(
        default=True,
        description="Mark KV pages before a hand-off, a restore or a load copies into them. If a mark is left, the "
        "request is refused or computed again. off is for benchmarks.",
    )
    ownership: bool = Field(
        default=True,
        description="Check before each forward pass that the slots which it reads hold the request's own KV. A "
        "request that fails is computed again, or else gets 500.",
    )
    scrub: bool = Field(
        default=False,
        description="Zero a request's new pages before a hand-off, a restore or a load copies KV into them.",
    )
    kv_digest: bool = Field(
        default=False,
        description="Compare a digest of a hand-off's KV bytes before the first token. Set it on both legs.",
    )
    tenant_source: str = Field(
        default="auto",
        title="{auto,none,authorization,cache-salt,header:NAME}",
        description="What names a tenant. With auto, the credential, the header x-request-id-tenant and the end user "
        "in the body do so together. With authorization, cache-salt or header:NAME, that one value does. With none, "
        "all share one cache.",
    )
    tenant_secret_file: str = Field(
        default="",
        title="FILE",
        description="An optional secret of at least 32 bytes, the same on every worker. It keeps a tenant's name "
        "from being guessed from its cache namespace, and gives tenants pseudonyms in the log.",
    )
    tenant_groups_file: str = Field(
        default="",
        title="FILE",
        description="Makes one tenant of several credentials. Each line has a credential's SHA-256 and the tenant's "
        "name.",
    )
    tenant_signing_key_file: str = Field(
        default="",
        title="FILE",
        description="The keys, one a line, with which your gateway signs a tenant's name. The header or cache_salt "
        "must then be NAME.SIGNATURE, with the name's HMAC-SHA256 in hex.",
    )
    tenant_revoked_file: str = Field(
        default="", title="FILE", description="Signed names, one a line, that are no longer accepted."
    )
    tenant_missing: Literal["isolate", "reject"] = Field(
        default="isolate",
        description="For a request that names no tenant: isolate serves it apart from those that do, and reject "
        "answers 400.",
    )
    public_prefix: tuple[Annotated[str, Field(min_length=1)], ...] = Field(
        default=(),
        title="FILE",
        description="A prefix that all tenants may share: text, or JSON with chat messages or token ids. Repeat the "
        "flag for several. In a variable, separate the paths with ':'; in the file, give a list.",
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
