"""Ways of running SGLang that would go around the guard. Each is refused before the model loads."""

from __future__ import annotations

from sglang_guard.config import Settings
from sglang_guard.engine import compat
from sglang_guard.engine.compat import front_ends
from sglang_guard.engine.compat.protocols import ServerArgs
from sglang_guard.engine.frontends import adapters
from sglang_guard.engine.hooks import run
from sglang_guard.engine.hooks.patching import Function, StartupRefused, hook
from sglang_guard.engine.tenants import setup

_RAY = "Ray's scheduler actors load no hooks"
_FILES = ("tenant_groups_file", "tenant_signing_key_file", "tenant_revoked_file")
_MEANINGLESS_WITH = {"auto": _FILES, "none": (*_FILES, "tenant_secret_file", "tenant_missing", "public_prefix")}


def check(args: ServerArgs) -> None:
    def given(name: str) -> object:
        return getattr(args, name, None)

    if not run.current().folder:  # only the launcher chooses the front end; its children inherit the choice
        run.update(front_end=adapters.choose(args).front_end)
    settings, obstacle = run.current().settings, adapters.current().obstacle(args)
    unguarded = {
        f"--use-ray: {_RAY}": given("use_ray"),
        obstacle: obstacle,
        "--enable-pd-role-switch: limits are checked once, for one role": given("enable_pd_role_switch"),
    }
    for reason, present in unguarded.items():
        if present:
            raise StartupRefused(f"cannot guard a server with {reason}.")
    fake = args.disaggregation_transfer_backend == "fake" and args.disaggregation_mode != "null"
    if fake and not settings.allow_fake_transfer:
        raise StartupRefused(
            "the fake transfer back end answers from pages that nobody wrote. "
            "For a benchmark without real tenants, add --guard-allow-fake-transfer."
        )
    check_tenants(settings, args)


def check_tenants(settings: Settings, args: ServerArgs) -> None:
    for name in _MEANINGLESS_WITH.get(settings.tenant_source, ()):
        if getattr(settings, name) != Settings.model_fields[name].default:
            flag = f"--guard-{name.replace('_', '-')}"
            raise StartupRefused(f"{flag} does nothing with --guard-tenant-source {settings.tenant_source}.")
    setup.check(args)


class Preflight:
    @hook(f"{compat.ARGS}:prepare_server_args")
    def prepare_server_args(self, original: Function, *args: object, **kwargs: object) -> ServerArgs:
        """Refuse a command line that cannot be guarded."""
        server_args: ServerArgs = original(*args, **kwargs)
        check(server_args)
        return server_args

    @hook(f"{compat.ARGS}:ServerArgs.check_server_args")
    def check_server_args(self, original: Function, server_args: ServerArgs, *args: object, **kwargs: object) -> object:
        """Refuse arguments that cannot be guarded, from a stack that builds ServerArgs without a command line."""
        check(server_args)
        return original(server_args, *args, **kwargs)


class NoRay:
    @hook(f"{front_ends.RAY}:RayEngine._launch_scheduler_processes")
    def launch_scheduler_processes(self, original: Function, *args: object, **kwargs: object) -> None:
        """Refuse a RayEngine, which need not have set use_ray."""
        raise StartupRefused(f"cannot guard a server with RayEngine: {_RAY}.")
