"""Ways of running SGLang that would go around the guard. Each is refused before the model loads."""

from __future__ import annotations

from typing import Any

from sglang_guard.engine import compat, run, tenant_setup
from sglang_guard.engine.patching import Function, Patch, StartupRefused


def check(args: Any) -> None:
    def given(name: str) -> Any:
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
    tenant_setup.check(args)


def _after_parsing(original: Function) -> Function:
    def prepare_server_args(*args: Any, **kwargs: Any) -> Any:
        server_args = original(*args, **kwargs)
        check(server_args)
        return server_args

    return prepare_server_args


def _before_launching(original: Function) -> Function:
    def check_server_args(self: Any, *args: Any, **kwargs: Any) -> Any:
        check(self)
        return original(self, *args, **kwargs)

    return check_server_args


PATCHES = [
    Patch(f"{compat.ARGS}:prepare_server_args", _after_parsing, "Refuse a command line that cannot be guarded"),
    Patch(
        f"{compat.ARGS}:ServerArgs.check_server_args",
        _before_launching,
        "The same, for stacks that build the arguments themselves",
        ("self",),
    ),
]
