"""Ways of running SGLang that would go around the guard. Each is refused before the model loads."""

from __future__ import annotations

from typing import Any

from sglang_guard.config import Settings
from sglang_guard.engine import compat
from sglang_guard.engine.boot import run
from sglang_guard.engine.boot.patching import Function, StartupRefused, hook
from sglang_guard.engine.compat.protocols import ServerArgs


def check(args: ServerArgs) -> None:
    def given(name: str) -> object:
        return getattr(args, name, None)

    settings = run.current().settings
    unguarded = {
        "--use-ray: Ray's scheduler actors load no hooks": given("use_ray"),
        "SGLANG_RUST_SERVER: the Rust front end replaces the code that checks requests": compat.upstream(
            "sglang.srt.environ", "envs"
        ).SGLANG_RUST_SERVER.get(),
        "--grpc-mode or --smg-grpc-mode: that server bypasses the code that checks requests": (
            given("grpc_mode") or given("smg_grpc_mode")
        ),
        "--enable-http2 and several tokenizer workers: those workers would load no hooks": (
            given("enable_http2") and args.tokenizer_worker_num > 1
        ),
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
    if settings.tenant_source != "none":
        from sglang_guard.engine.tenants import setup

        return setup.check(args)
    for name, field in Settings.model_fields.items():
        if name.startswith(("tenant_", "public_")) and getattr(settings, name) != field.default:
            flag = f"--guard-{name.replace('_', '-')}"
            raise StartupRefused(f"{flag} does nothing without --guard-tenant-source: tenants would share.")


class Preflight:
    @hook(f"{compat.ARGS}:prepare_server_args")
    def prepare_server_args(self, original: Function, *args: Any, **kwargs: Any) -> ServerArgs:
        """Refuse a command line that cannot be guarded."""
        server_args: ServerArgs = original(*args, **kwargs)
        check(server_args)
        return server_args

    @hook(f"{compat.ARGS}:ServerArgs.check_server_args")
    def check_server_args(self, original: Function, server_args: ServerArgs, *args: Any, **kwargs: Any) -> object:
        """Refuse such arguments from a stack that builds them itself."""
        check(server_args)
        return original(server_args, *args, **kwargs)
