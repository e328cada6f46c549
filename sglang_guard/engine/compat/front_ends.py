"""Where the other front ends keep what the guard wraps, and how their releases differ."""

from __future__ import annotations

import json
import os
import re
from typing import Any

from sglang_guard.engine import compat
from sglang_guard.engine.compat.protocols import ServerArgs

RUST = "sglang.srt.rust_server.server"
RUST_WARMUPS = "sglang.srt.rust_server.warmups"
RAY = "sglang.srt.ray.engine"
GRPC = "smg_grpc_servicer.sglang"
GRPC_SERVER = f"{GRPC}.server"
DYNAMO = "dynamo.sglang"
DYNAMO_WORKER = f"{DYNAMO}.init_llm"

_AUTH = "sglang.srt.utils.auth"
# Rust appends "#" and a number to each id that a client chose. 0.5.23 lets such an id begin like a health check's.
_RUST_HEALTH_CHECK = re.compile(r"HEALTH_CHECK_[0-9a-f]{32}")
_MAY_HOLD_A_SECRET = re.compile(r"key|password|secret|watermark|_config$")


def rust_hears_of_aborts() -> bool:
    return compat.has(RUST, "RustServer.push_abort")


def is_rust_health_check(message: Any) -> bool:
    return _RUST_HEALTH_CHECK.fullmatch(message.rid) is not None


def is_like_rust_warmup(message: Any, may_have_image: bool) -> bool:
    """Whether this has the content of Rust's warm-up, which is built in compiled code and has no other mark."""
    if "#" in message.rid or message.stream or message.return_logprob or message.sampling_params.max_new_tokens != 8:
        return False
    if message.mm_inputs is not None:
        return may_have_image
    # The ids are for a worker without a tokenizer.
    return message.input_text == "The capital city of France is" or list(message.input_ids) == [10, 11, 12]


def grpc_reports_refusals() -> bool:
    """Whether smg's servicer gives a stream the status with which a scheduler has refused it."""
    return compat.has(f"{GRPC}.servicer", "scheduler_abort")


def node_listens() -> bool:
    """Whether a scheduler of this node has a Rust listener, as each data-parallel group's first has."""
    return bool(compat.upstream(compat.ENGINE, "node_hosts_rust_server")())


def dynamo_port() -> int | None:
    """Dynamo ignores --port. This is the port of its own health checks and metrics, if it has one."""
    given = os.environ.get("DYN_SGLANG_GATEWAY_SYSTEM_PORT") or os.environ.get("DYN_SYSTEM_PORT", "")
    return int(given) or None if given.isdecimal() else None


def public_arguments(args: Any) -> dict[str, object]:
    """The arguments in effect, less any that may hold a secret."""
    values = args.resolved_dict() if hasattr(args, "resolved_dict") else vars(args)
    kept = {name: value for name, value in values.items() if name[0] != "_" and not _MAY_HOLD_A_SECRET.search(name)}
    plain: dict[str, object] = json.loads(json.dumps(kept, default=str), parse_constant=str)
    return plain


def require_keys(app: object, args: ServerArgs) -> None:
    """Give the app SGLang's own rules for --api-key and --admin-api-key."""
    keys = {"api_key": args.api_key, "admin_api_key": args.admin_api_key}
    add = compat.upstream(_AUTH, "add_api_key_middleware")
    add(app, **({"get_keys": lambda: tuple(keys.values())} if compat.has(_AUTH, "AUTH_LEVELS") else keys))
