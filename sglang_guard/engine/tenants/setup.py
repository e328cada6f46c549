"""Checking the tenant settings and reading their files. Each process reads them itself, so no secret is passed on."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from sglang_guard import small_files
from sglang_guard.config import Settings
from sglang_guard.engine import compat
from sglang_guard.engine.compat import cache
from sglang_guard.engine.compat.protocols import ServerArgs
from sglang_guard.engine.hooks import run
from sglang_guard.engine.hooks.patching import StartupRefused
from sglang_guard.policy import identity, prefixes
from sglang_guard.policy.namespace import LaunchKey, Secret

MIN_KEY_BYTES = 32
MAX_FILE_BYTES = 16 << 20
MAX_PREFIXES = 256

_MAKE_ONE = "Make one with: openssl rand -hex 32"
_T = TypeVar("_T")


@dataclass
class Setup:
    secret: Secret
    identifier: identity.Identifier  # replaced when its files change, under --guard-watch
    declared: Mapping[str, prefixes.Declared] = field(repr=False)  # by path


@functools.cache
def current() -> Setup:
    return load(run.current().settings)


def stamps() -> LaunchKey:
    """The key for stamps. With elastic EP the nodes share no key of this launch, so it comes from the secret."""
    return _launch_key(run.current().key or current().secret.namespace(b"stamps"))


def tags() -> LaunchKey:
    """The key for tags. They show in SGLang's logs, so it is random, and allows no guess at a tenant."""
    return _launch_key(run.current().token)


_launch_key = functools.cache(LaunchKey)


def check(args: ServerArgs) -> None:
    """Refuse a server whose tenants would not be kept apart as the settings say."""
    identifier, front_end = current().identifier, run.current().front_end
    if identifier.header == "authorization" and args.api_key:
        raise StartupRefused(
            "with --api-key every client sends the same credential, so all would be one tenant. "
            "Check each client's own key in your gateway and drop --api-key, or use --guard-tenant-source header:NAME."
        )
    if front_end.identity == "nothing" and (identifier.is_explicit or current().declared):
        raise StartupRefused(
            f"{front_end.title} passes on neither a header nor a cache_salt, so no request could name its tenant. "
            "Drop the tenant settings, and keep tenants apart with --disable-radix-cache."
        )
    if front_end.identity != "headers" and identifier.header:
        raise StartupRefused(
            f"the {front_end.name} front end passes no header on. Use --guard-tenant-source cache-salt."
        )
    if front_end.identity == "a replaceable salt" and identifier.source == "cache-salt" and not identifier.signing_keys:
        raise StartupRefused(
            f"{front_end.title} lets a client's x-tenant-id header replace the cache_salt that your gateway has set. "
            "Sign the tenants' names, and add --guard-tenant-signing-key-file."
        )
    for part in () if identifier.source == "none" or front_end.identity == "nothing" else cache.salt_losers(args):
        raise StartupRefused(
            f"cannot keep tenants apart on SGLang {compat.version()} with {part}. Do without that, or upgrade SGLang "
            "if a later release keeps the salt. If all callers may share one cache, set --guard-tenant-source none."
        )


def load(settings: Settings) -> Setup:
    if len(settings.public_prefix) > MAX_PREFIXES:
        raise StartupRefused(f"--guard-public-prefix: more than the limit of {MAX_PREFIXES} files.")
    secret = Secret(_read("tenant_secret_file", path, _secret) if (path := settings.tenant_secret_file) else b"")
    declared = {path: _read("public_prefix", path, _prefix) for path in settings.public_prefix}
    return Setup(secret, load_identifier(settings, secret), declared)


def load_identifier(settings: Settings, secret: Secret) -> identity.Identifier:
    if settings.tenant_signing_key_file and settings.tenant_source == "authorization":
        raise StartupRefused("--guard-tenant-signing-key-file needs --guard-tenant-source header:NAME or cache-salt.")
    if settings.tenant_revoked_file and not settings.tenant_signing_key_file:
        raise StartupRefused("--guard-tenant-revoked-file needs --guard-tenant-signing-key-file.")
    identifier = identity.Identifier(settings.tenant_source)
    for setting, path in identifiers_files(settings).items():
        identifier = with_file(identifier, setting, path, secret)
    return identifier


def identifiers_files(settings: Settings) -> dict[str, str]:
    """The paths of the signing keys, the groups and the revoked names, by setting."""
    names = "tenant_signing_key_file", "tenant_groups_file", "tenant_revoked_file"
    return {name: path for name in names if (path := getattr(settings, name))}


def with_file(identifier: identity.Identifier, setting: str, path: str, secret: Secret) -> identity.Identifier:
    """The identifier, with what one of its files holds now."""
    if setting == "tenant_groups_file":
        return replace(identifier, groups=_read(setting, path, lambda path: identity.parse_groups(_text(path))))
    if setting == "tenant_revoked_file":
        return replace(identifier, revoked=_read(setting, path, lambda path: identity.parse_revoked(_text(path))))
    keys = _read(setting, path, _signing_keys)
    if any(map(secret.equals, keys)):
        raise StartupRefused("the signing key, which the gateway holds too, must differ from the tenant secret.")
    return replace(identifier, signing_keys=keys)


def unusable(setting: str, path: str, reason: object) -> StartupRefused:
    return StartupRefused(f"--guard-{setting.replace('_', '-')} {path!r}: {reason}")


def _read(setting: str, path: str, read: Callable[[str], _T]) -> _T:
    try:
        if small_files.is_pipe(path):
            raise ValueError("it is a pipe, and each process must read it. Use a file.")
        return read(path)
    except ValueError as error:
        raise unusable(setting, path, error) from None


def _text(path: str) -> str:
    return small_files.to_text(small_files.read_bytes(path, MAX_FILE_BYTES))


def _secret(path: str) -> bytes:
    """The secret in this file: binary content as it is, or text without the white space around it."""
    secret = small_files.read_bytes(path, small_files.MAX_KEY_FILE_BYTES)
    with contextlib.suppress(ValueError):
        secret = small_files.to_text(secret).strip().encode()
    return _long_enough(secret)


def _signing_keys(path: str) -> list[bytes]:
    """One key a line, so that a gateway can move to a new key while the old one still holds."""
    return [_long_enough(key.encode()) for key in small_files.read_keys(path) or [""]]


def _long_enough(key: bytes) -> bytes:
    if len(key) < MIN_KEY_BYTES:
        raise ValueError(f"too short: it needs at least {MIN_KEY_BYTES} bytes. {_MAKE_ONE}")
    return key


def _prefix(path: str) -> prefixes.Declared:
    return prefixes.parse(_text(path), must_be_json=path.lower().endswith(".json"))
