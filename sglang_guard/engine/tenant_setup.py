"""The tenant settings, checked, and their files, read. Each process reads them itself, so no secret is passed on."""

from __future__ import annotations

import functools
import io
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from sglang_guard.config import Settings
from sglang_guard.engine import compat, run
from sglang_guard.engine.compat import cache
from sglang_guard.engine.patching import StartupRefused
from sglang_guard.policy import identity, prefixes
from sglang_guard.policy.namespace import Secret

MIN_KEY_BYTES = 32
MAX_KEY_FILE_BYTES = 4096
MAX_FILE_BYTES = 16 << 20
MAX_PREFIXES = 256

_MAKE_ONE = "Make one with: openssl rand -hex 32"
_T = TypeVar("_T")


@dataclass(frozen=True)
class Setup:
    secret: Secret
    identifier: identity.Identifier
    declared: Mapping[str, prefixes.Declared] = field(repr=False)  # by path


def is_on() -> bool:
    return run.current().settings.tenant_source != "none"


@functools.cache
def current() -> Setup:
    return load(run.current().settings)


def check(args: Any) -> None:
    """Refuse a server whose tenants would not be kept apart as the settings say."""
    settings = run.current().settings
    if not is_on():
        default = Settings()
        for name, value in vars(settings).items():
            if name.startswith(("tenant_", "public_")) and value != getattr(default, name):
                raise StartupRefused(f"{_flag(name)} does nothing without --guard-tenant-source: tenants would share.")
        return
    if current().identifier.header == "authorization" and args.api_key:
        raise StartupRefused(
            "with --api-key every client sends the same credential, so all would be one tenant. "
            "Check each client's own key in your gateway and drop --api-key, or use --guard-tenant-source header:NAME."
        )
    for part in cache.salt_losers(args):
        raise StartupRefused(f"cannot keep tenants apart on SGLang {compat.version()} with {part}.")


def load(settings: Settings) -> Setup:
    if not settings.tenant_secret_file:
        raise StartupRefused(f"--guard-tenant-source needs --guard-tenant-secret-file. {_MAKE_ONE}")
    if len(settings.public_prefix) > MAX_PREFIXES:
        raise StartupRefused(f"--guard-public-prefix: more than the limit of {MAX_PREFIXES} files.")
    secret = _read("tenant_secret_file", settings.tenant_secret_file, MAX_KEY_FILE_BYTES, _secret)
    keys: list[bytes] = []
    groups: dict[bytes, bytes] = {}
    if path := settings.tenant_signing_key_file:
        if settings.tenant_source == "authorization":
            raise StartupRefused("--guard-tenant-signing-key-file needs --guard-tenant-source header:NAME.")
        keys = _read("tenant_signing_key_file", path, MAX_KEY_FILE_BYTES, _signing_keys)
        if secret in keys:
            raise StartupRefused("the signing key, which the gateway holds too, must differ from the tenant secret.")
    if path := settings.tenant_groups_file:
        groups = _read("tenant_groups_file", path, MAX_FILE_BYTES, lambda data: identity.parse_groups(_text(data)))
    declared = {
        path: _read("public_prefix", path, MAX_FILE_BYTES, functools.partial(_prefix, path))
        for path in settings.public_prefix
    }
    return Setup(Secret(secret), identity.Identifier(settings.tenant_source, groups, keys), declared)


def unusable(setting: str, path: str, reason: object) -> StartupRefused:
    return StartupRefused(f"{_flag(setting)} {path!r}: {reason}")


def _flag(setting: str) -> str:
    return f"--guard-{setting.replace('_', '-')}"


def _read(setting: str, path: str, limit: int, parse: Callable[[bytes], _T]) -> _T:
    try:
        with open(path, "rb") as file:
            data = file.read(limit + 1)
        if len(data) > limit:
            raise ValueError(f"larger than the limit of {limit // 1024} KiB")
        return parse(data)
    except OSError as error:
        raise unusable(setting, path, f"cannot read it: {error.strerror}") from None
    except UnicodeDecodeError:
        raise unusable(setting, path, "not UTF-8 text; save it as UTF-8") from None
    except ValueError as error:
        raise unusable(setting, path, error) from None


def _text(data: bytes) -> str:
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()


def _secret(data: bytes) -> bytes:
    """Random bytes count as they are. Text counts without the white space around it."""
    try:
        return _long_enough(_text(data).strip().encode())
    except UnicodeDecodeError:
        return _long_enough(data)


def _signing_keys(data: bytes) -> list[bytes]:
    """One key a line, so that a gateway can move to a new key while the old one still holds."""
    lines = [line.strip() for line in _text(data).split("\n") if line.strip()]
    return [_long_enough(line.encode()) for line in lines or [""]]


def _long_enough(key: bytes) -> bytes:
    if len(key) < MIN_KEY_BYTES:
        raise ValueError(f"too short: it needs at least {MIN_KEY_BYTES} bytes. {_MAKE_ONE}")
    return key


def _prefix(path: str, data: bytes) -> prefixes.Declared:
    return prefixes.parse(_text(data), must_be_json=path.lower().endswith(".json"))
