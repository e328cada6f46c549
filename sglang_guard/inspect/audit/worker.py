"""What is known of one worker, whether from its endpoints or from its log."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from sglang_guard.inspect import limits

# The server arguments that the checks read, with their types. No other is kept: some hold keys.
ARGUMENTS: dict[str, type] = {
    **dict.fromkeys(("page_size", "num_reserved_decode_tokens", "dcp_size", "speculative_num_steps"), int),
    **dict.fromkeys(("speculative_eagle_topk", "speculative_num_draft_tokens"), int),
    **dict.fromkeys(("disaggregation_mode", "disaggregation_transfer_backend", "served_model_name", "kv_canary"), str),
    **dict.fromkeys(("hicache_storage_backend", "radix_cache_backend", "speculative_algorithm"), str),
    **dict.fromkeys(("dllm_algorithm", "device"), str),
    **dict.fromkeys(("allow_auto_truncate", "disaggregation_enable_kv_checksum", "disable_radix_cache"), bool),
    **dict.fromkeys(("enable_lmcache", "enable_flexkv", "enable_unified_cache_external_linker"), bool),
    **dict.fromkeys(("enable_hisparse", "enable_kv_cache_sharding"), bool),
}
_ROLES = {"prefill": "prefill", "decode": "decode", "null": "ordinary"}


@dataclass(frozen=True)
class Guard:
    version: str
    mode: str
    settings: Mapping[str, Any] | None  # None where the log does not give them

    def setting(self, name: str) -> Any:
        return (self.settings or {}).get(name)

    def enforces(self, check: str) -> bool:
        checks = self.setting("checks")
        return bool((checks.get(check, self.mode) if isinstance(checks, dict) else self.mode) == "enforce")

    def has(self, name: str) -> bool:
        """Whether an optional protection is at work."""
        on = self.setting(name) not in (None, False, "", "none", [])
        return on and (name != "kv_digest" or self.enforces("digest"))


@dataclass
class Worker:
    name: str
    args: dict[str, Any]
    role: str = ""  # prefill, decode or ordinary; empty if unknown
    version: str = ""
    version_doubt: str = ""  # why it may only resemble that version
    sizes: limits.Sizes | None = None
    sizes_doubt: str = ""
    guard: Guard | None = None
    guard_doubt: str = ""  # why it is not known whether there is one
    refusal: str = ""  # why the guard did not let it start
    variables: Mapping[str, Any] | None = field(default=None, repr=False)  # its SGLANG_* variables, if it shows them

    @classmethod
    def of(cls, name: str, arguments: Mapping[str, Any]) -> Worker:
        args = {
            key: arguments[key]
            for key, kind in ARGUMENTS.items()
            if key in arguments and type(arguments[key]) in (kind, type(None))
        }
        return cls(name, args, _ROLES.get(args.get("disaggregation_mode") or "", ""))

    @property
    def release(self) -> tuple[int, ...]:
        return limits.release_number(self.version)

    @property
    def hands_off(self) -> bool:
        """An unknown role gets the stricter checks."""
        return self.role != "ordinary"

    def enforces(self, check: str) -> bool:
        return self.guard is not None and self.guard.enforces(check)

    def has(self, protection: str) -> bool:
        return self.guard is not None and self.guard.has(protection)

    @property
    def margin(self) -> int:
        """From 1.0.1 EAGLE's draft tokens count against the prompt."""
        if self.release < (1, 0, 1) or self.args.get("speculative_algorithm") not in (
            "EAGLE",
            "EAGLE3",
            "FROZEN_KV_MTP",
        ):
            return limits.MARGIN
        steps, top, drafts = (
            int(self.args.get(f"speculative_{name}") or 0) for name in ("num_steps", "eagle_topk", "num_draft_tokens")
        )
        return limits.MARGIN + max(steps * top, drafts)

    def logical(self, pool: int) -> int:
        """Up to 0.5.20 the reported pool is one rank's share under decode context parallelism."""
        return pool * (max(self.args.get("dcp_size") or 1, 1) if self.release < (0, 5, 21) else 1)

    def measure(self, pool: int, context: int, accepted: int | None = None) -> None:
        """`accepted` is the longest prompt that SGLang's length check passes, where the worker has said so."""
        if accepted is None:
            accepted = limits.longest_accepted(min(pool, context) - self.margin, self.version)
        reserved = (self.args.get("num_reserved_decode_tokens") or 0) if self.role == "decode" else None
        self.sizes = limits.sizes(pool, context, accepted, max(self.args.get("page_size") or 1, 1), reserved)

    def take_from_guard(self, pool: int, context: int, input_limit: int, capacity: int | None = None) -> None:
        self.measure(pool, context)
        assert self.sizes is not None
        capacity = self.sizes.capacity if capacity is None else capacity
        self.sizes = replace(self.sizes, input_limit=input_limit, capacity=capacity)

    def summary(self) -> dict[str, Any]:
        sizes = asdict(self.sizes) if self.sizes else {}
        return {
            "target": self.name,
            "role": self.role or None,
            "sglang_version": self.version or None,
            "guard_version": self.guard.version if self.guard else None,
            **{f"{name}_tokens": sizes.get(name) for name in ("pool", "capacity", "context", "input_limit")},
        }
