"""Where SGLang keeps rows by KV slot outside the KV pool, and how a forward pass's rows divide among its requests."""

from __future__ import annotations

import functools
from typing import Any

from sglang_guard.engine import compat

CAPTURE = "sglang.srt.state_capturer.base"
BATCHES = "sglang.srt.model_executor.forward_batch_info"
RUNNER = "sglang.srt.model_executor.model_runner"
RESULTS = "sglang.srt.managers.scheduler_components.batch_result_processor"
# Each store's capturer among the process's resources, and its field in a forward pass's output.
STORES = {"experts_capturer": "routed_experts_output", "indexer_capturer": "indexer_topk_output"}


def capturers() -> list[Any]:
    """The capturers of this rank's stores. From 1.0.1 only the rank that sends outputs keeps routed experts."""
    resources = compat.upstream("sglang.srt.runtime_context", "get_resources")()
    found = (getattr(resources, name) for name in STORES)
    return [capturer for capturer in found if capturer is not None]


def is_left_out_of_handoffs(scheduler: Any) -> bool:
    """From 1.0.1, Hy4-Flash's indexer keeps raw keys by slot, which the forward pass reads and prefill never sends."""
    return any(hasattr(layer, "_raw_key_buffer") for layer in scheduler.tp_worker.model_runner.model.modules())


def rows_per_request(forward_batch: Any, capturers: list[Any]) -> list[int]:
    """How many rows each request has in this pass, in order. Empty if their rows cannot be told apart."""
    if forward_batch.positions is None or not forward_batch.batch_size:
        return []
    if forward_batch.can_run_tbo and not all(_keeps_halves_apart(capturer.__module__) for capturer in capturers):
        return []
    if forward_batch.forward_mode.is_decode() or forward_batch.forward_mode.is_target_verify():
        return [len(forward_batch.input_ids) // forward_batch.batch_size] * forward_batch.batch_size
    return list(forward_batch.extend_seq_lens_cpu or ())


@functools.cache
def _keeps_halves_apart(module: str) -> bool:
    """Under two-batch overlap, the second half's rows overwrite the first's. 1.0.1 fixed that for routed experts."""
    return "tbo_parent_token_range" in compat.source_of(module)
