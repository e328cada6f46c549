"""What is known of one worker, whether from its endpoints or from its log."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from sglang_guard.inspect import limits
from sglang_guard.inspect.endpoint import Endpoint
from sglang_guard.inspect.findings import Stopped
from sglang_guard.inspect.status import State, Status

# The server arguments that the checks read, with their types. No other is kept: some hold keys.
ARGUMENTS: dict[str, type] = {
    **dict.fromkeys(("page_size", "num_reserved_decode_tokens", "disaggregation_bootstrap_port", "nnodes"), int),
    **dict.fromkeys(("tp_size", "pp_size", "dp_size", "attn_dp_size", "dcp_size"), int),
    **dict.fromkeys(("speculative_num_steps", "speculative_eagle_topk", "speculative_num_draft_tokens"), int),
    **dict.fromkeys(("served_model_name", "model_path", "weight_version", "kv_cache_dtype", "kv_canary"), str),
    **dict.fromkeys(("hicache_storage_backend", "radix_cache_backend", "speculative_algorithm", "dllm_algorithm"), str),
    **dict.fromkeys(("disaggregation_mode", "disaggregation_transfer_backend"), str),
    **dict.fromkeys(("disaggregation_decode_retraction_backup", "disaggregation_decode_allocation_policy"), str),
    **dict.fromkeys(("allow_auto_truncate", "disaggregation_enable_kv_checksum", "disable_radix_cache"), bool),
    **dict.fromkeys(("enable_lmcache", "enable_flexkv", "enable_unified_cache_external_linker"), bool),
    **dict.fromkeys(("enable_hisparse", "enable_kv_cache_sharding", "enable_hierarchical_cache", "enable_lora"), bool),
    **dict.fromkeys(("smg_grpc_mode", "grpc_mode"), bool),
}
# What an old release does, if it is from before the argument.
_BEFORE_THE_ARGUMENT = {
    "disaggregation_mode": "null",
    "num_reserved_decode_tokens": 512,
    **dict.fromkeys(("hicache_storage_backend", "enable_lmcache", "enable_flexkv")),
}
OLDEST = "0.5.18"  # the first release that the guard runs on
BEFORE_OLDEST = f"before {OLDEST}"  # in place of the version, where a log shows no more than that

_LEGS, _ALL = ("prefill", "decode"), ("prefill", "decode", "ordinary")
# The roles in which each protection has work to do.
PROTECTIONS = {
    **dict.fromkeys(("pool", "admission", "tenants", "ownership", "weights"), _ALL),
    **dict.fromkeys(("receipt", "skip", "hold_pages", "kv_digest"), _LEGS),
    **dict.fromkeys(("write_check", "write_check_restores", "scrub"), ("decode",)),
    **dict.fromkeys(("write_check_loads", "side_stores"), _ALL),
    "public_prefixes": ("prefill", "ordinary"),
}
OPTIONAL = ("kv_digest", "scrub", "public_prefixes")  # the others are on by default


@dataclass
class Worker:
    name: str
    args: dict[str, Any]
    role: str = ""  # prefill, decode or ordinary; empty if unknown
    version: str = ""
    version_doubt: str = ""  # why it may only resemble that version
    sizes: limits.Sizes | None = None
    sizes_doubt: str = ""
    window_binds: bool = False  # whether a sliding window's pool is what limits the prompt
    guard: Status | None = None
    guard_doubt: Stopped | None = None  # why it is not known whether there is one
    refusal: str = ""  # why the guard did not let it start
    endpoint: Endpoint | None = field(default=None, repr=False)  # as the operator or the router named it
    guard_endpoint: Endpoint | None = field(default=None, repr=False)  # where the guard's routes are

    @classmethod
    def of(cls, name: str, version: str, arguments: Mapping[str, Any], endpoint: Endpoint | None = None) -> Worker:
        worker = cls(name, {}, version=version[:80], endpoint=endpoint)
        for key, value in ({**_BEFORE_THE_ARGUMENT, **arguments} if worker.too_old else arguments).items():
            if key in ARGUMENTS and type(value) in (ARGUMENTS[key], type(None)):
                worker.args[key] = value
        mode = worker.args.get("disaggregation_mode")
        worker.role = "ordinary" if mode == "null" else mode if mode in _LEGS else ""
        return worker

    @property
    def release(self) -> tuple[int, ...]:
        """Empty if unknown."""
        return (0,) if self.version == BEFORE_OLDEST else limits.release_number(self.version)

    @property
    def too_old(self) -> bool:
        return () < self.release < limits.release_number(OLDEST)

    @property
    def hands_off(self) -> bool:
        """An unknown role gets the stricter checks."""
        return self.role != "ordinary"

    @property
    def front_end(self) -> str | None:
        is_grpc = self.args.get("smg_grpc_mode") or self.args.get("grpc_mode")
        return (self.guard.front_end if self.guard else None) or ("grpc" if is_grpc else None)

    @property
    def ranks(self) -> int:
        """The data-parallel ones. Each has a pool and a cache of its own."""
        return self.number("dp_size") * self.number("attn_dp_size")

    def number(self, argument: str) -> int:
        """One of SGLang's arguments that count something, or 1."""
        return max(int(self.args.get(argument) or 1), 1)

    def state(self, protection: str) -> State:
        """A worker says `off` both of what it lacks and of what it has no use for. This tells the two apart."""
        if self.guard and (reported := self.guard.state(protection)) is not State.OFF:
            return reported
        if (self.role and self.role not in PROTECTIONS.get(protection, ())) or self._has_no_use_for(protection):
            return State.IDLE
        return State.UNCONFIRMED if self.guard_doubt else State.OFF

    def _has_no_use_for(self, protection: str) -> bool:
        has_cache = not self.args.get("disable_radix_cache")
        match protection:
            case "write_check_loads":
                return not (has_cache and self.args.get("enable_hierarchical_cache"))
            case "write_check_restores":
                return self.has("write_check") or self.args.get("disaggregation_decode_retraction_backup") == "none"
            case "tenants":  # on the other front ends, the cache is all that it keeps apart
                return not has_cache and self.front_end in ("grpc", "rust", "dynamo")
        return protection == "side_stores"  # no setting turns it off

    def states(self) -> dict[str, State]:
        return {name: self.state(name) for name in (*PROTECTIONS, *(self.guard.protections if self.guard else ()))}

    def has(self, *protections: str) -> bool:
        """Whether all of these are in effect."""
        return self.guard is not None and all(self.guard.state(name) is State.ACTIVE for name in protections)

    @property
    def margin(self) -> int:
        """From 1.0.1 EAGLE's draft tokens count against the prompt."""
        drafts = self.args.get("speculative_algorithm") in ("EAGLE", "EAGLE3", "FROZEN_KV_MTP")
        if self.release < (1, 0, 1) or not drafts:
            return limits.MARGIN
        tree = self.number("speculative_num_steps") * self.number("speculative_eagle_topk")
        return limits.MARGIN + max(tree, self.number("speculative_num_draft_tokens"))

    def measure(self, pool: int, context: int, accepted: int | None = None) -> limits.Sizes:
        """`accepted` is the longest prompt that SGLang's length check passes, where the worker has said so."""
        if accepted is None:
            accepted = limits.longest_accepted(min(pool, context) - self.margin, self.version)
        reserved = (self.args.get("num_reserved_decode_tokens") or 0) if self.role == "decode" else None
        self.sizes = limits.sizes(pool, context, accepted, self.number("page_size"), reserved)
        return self.sizes

    def take_status(self, fields: object, guard_endpoint: Endpoint | None = None) -> None:
        """Go by the guard's own account of the worker."""
        self.guard, self.guard_endpoint = Status.read(fields), guard_endpoint
        if (guard := self.guard) is None:
            self.guard_doubt = Stopped("The guard's account of itself is cut short, or not in a known format.")
            return
        self.role = guard.role
        sizes = self.measure(guard.pool_tokens, guard.context_tokens)
        capacity = sizes.capacity if guard.capacity_tokens is None else guard.capacity_tokens
        self.window_binds = capacity < sizes.capacity
        self.sizes = replace(sizes, input_limit=guard.input_limit_tokens, capacity=capacity)

    def summary(self) -> dict[str, Any]:
        sizes = asdict(self.sizes) if self.sizes else {}
        return {
            "target": self.name,
            "role": self.role or None,
            "sglang_version": None if self.version in ("", BEFORE_OLDEST) else self.version,
            "guard_version": self.guard.version if self.guard else None,
            "front_end": self.front_end,
            **{f"{name}_tokens": sizes.get(name) for name in ("pool", "capacity", "context", "input_limit")},
            "protections": self.states(),
        }
