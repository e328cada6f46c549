"""What the shapes of large fleets, and a device's timing, need to run on a plain CPU. See cpu_shims.py."""

import contextlib
import functools
import os
import random
import time
from types import SimpleNamespace
from typing import Any

from cpu_shims import _on_import, _triton
from wrapt import wrap_function_wrapper

_COMMON = "sglang.srt.disaggregation.common"


def dp_attention() -> None:
    @_on_import("sglang.srt.layers.attention.base_attn_backend")
    def padding(base: Any) -> None:
        """The padded requests of a batch have one token."""
        base.AttentionBackend.get_cpu_graph_seq_len_fill_value = lambda _: 1

    @_on_import("sglang.srt.distributed.parallel_state")
    def exchange(state: Any) -> None:
        """The LM head's collective is registered as an operator only for CUDA. Call what that operator calls."""
        state.GroupCoordinator.all_to_all_single = state.GroupCoordinator._all_to_all_single

    @_on_import("sglang.srt.managers.scheduler_components.idle_sleeper")
    def short_naps(sleepers: Any) -> None:
        """With --sleep-on-idle, an idle rank sleeps for 1 s between steps, and the busy ones wait for it."""
        sleepers.IdleSleeper.maybe_sleep = lambda sleeper: sleeper.poller.poll(20)

    padding()
    exchange()
    short_naps()


def staging() -> None:
    import torch

    @_on_import(f"{_COMMON}.staging_buffer")
    def any_device(buffer: Any) -> None:
        buffer._STAGING_SUPPORTED_DEVICE_TYPES = (*buffer._STAGING_SUPPORTED_DEVICE_TYPES, "cpu")
        buffer._check_kv_on_staging_device = lambda *_: None
        torch.cpu.Stream.device, torch.cpu.Stream.synchronize = torch.device("cpu"), lambda _: None

    @_on_import(f"{_COMMON}.staging_handler")
    def no_index(handlers: Any) -> None:
        """The handler's last step asserts that the pool's device has an index, which a CPU's lacks."""

        def start(wrapped: Any, handler: Any, args: Any, kwargs: Any) -> None:
            handler.device_module, handler.gpu_id = torch.cpu, 0
            with contextlib.suppress(AssertionError):
                wrapped(*args, **kwargs)

        wrap_function_wrapper(handlers, "DecodeStagingHandler.__init__", start)

    any_device()
    no_index()


@_on_import("sgl_kernel")
def lora(_: Any) -> None:
    """LoRA's batches are built in pinned memory."""
    import torch

    def unpinned(make: Any, *args: Any, pin_memory: bool = False, **kwargs: Any) -> Any:
        return make(*args, **kwargs)

    torch.Tensor.pin_memory = lambda tensor, *_: tensor
    for name in ("arange", "full", "ones", "tensor", "zeros"):
        setattr(torch, name, functools.partial(unpinned, getattr(torch, name)))


@_on_import("sglang.srt.state_capturer.base")
def experts(stores: Any) -> None:
    """The stores beside the KV are in pinned memory."""
    import torch

    zeros = torch.zeros
    torch.zeros = lambda *args, pin_memory=False, **kwargs: zeros(*args, **kwargs)
    stores.ALLOC_MEMORY_FUNCS = {"cpu": lambda shape, dtype, **_: zeros(shape, dtype=dtype)}


@_on_import("sglang_guard.engine.ownership.ledger_setup")
def other_numbering(setup: Any) -> None:
    """Stands for a release in which a forward pass reads another table of slots than the one that the guard knows."""
    ledger = setup.Ledger
    setup.Ledger = lambda table, *args: ledger(table.clone(), *args)


def sparse() -> None:
    """DSA's pool and model, without its indexer's kernels. In so short a context those choose every token."""

    @_on_import("sglang.srt.layers.attention.dsa.dsa_indexer")
    def dense(indexers: Any) -> None:
        indexers.Indexer.forward = lambda *args, **kwargs: None
        indexers.torch.cuda.synchronize = lambda *args: None  # MTP calls it whatever the device

    @_on_import("sglang.srt.arg_groups.overrides")
    def any_device(overrides: Any) -> None:
        overrides._dsa_kv_cache_dtype_default = overrides._dsa_split_backend_resolution = lambda view: {}

    dense()
    any_device()


def eagle() -> None:
    """Needs `ngram` and `streams` too."""

    @_on_import("sgl_kernel")
    def interpreted(kernels: Any) -> None:
        def assign(rows: Any, *args: Any) -> None:
            kernel = _triton("kernels.ops.speculative.cache_locs", "assign_draft_cache_locs_contiguous")
            unused = {"positions": None, "mrope": None, "WRITE_POSITIONS": False, "WRITE_MROPE": False}
            kernel[(len(rows),)](rows, *args, BS=len(rows), **unused)

        def build(*args: Any) -> None:
            _triton("kernels.ops.speculative.spec_tree", "sgl_build_tree_kernel_triton")(*args)

        kernels.assign_draft_cache_locs_contiguous_cpu, kernels.build_tree_kernel_efficient_cpu = assign, build

    @_on_import("sglang.srt.speculative.eagle_utils")
    def whole_mask(trees: Any) -> None:
        trees.default_tree_mask_mode = lambda: trees.TreeMaskMode.FULL_MASK  # as Triton's attention needs

    @_on_import("sglang.srt.speculative.eagle_info")
    def idle_ranks(inputs: Any) -> None:
        inputs.EagleVerifyInput.kv_indptr = None  # Triton's attention reads it on an idle rank under DP attention

    interpreted()
    whole_mask()
    idle_ranks()


@_on_import("sglang.srt.disaggregation.decode")
def deferred_publish(decode: Any) -> None:
    """On CUDA, 1.0.1 gives prefill a request's addresses one step after it has reserved them. Needs `streams` too."""
    import torch

    def start(wrapped: Any, queue: Any, args: Any, kwargs: Any) -> None:
        wrapped(*args, **kwargs)
        queue._defer_publish, queue._publish_stream = True, torch.cpu.Stream()

    def publish(wrapped: Any, queue: Any, args: Any, kwargs: Any) -> None:
        if queue._pending_publish:
            print("The lab publishes late.", flush=True)
        wrapped(*args, **kwargs)

    torch.cuda.current_stream, torch.cuda.stream = torch.cpu.current_stream, torch.cpu.stream
    wrap_function_wrapper(decode, "DecodePreallocQueue.__init__", start)
    wrap_function_wrapper(decode, "DecodePreallocQueue.publish_pending_destinations", publish)


@_on_import("sglang_guard.engine.hooks.stream")
def late_events(streams: Any) -> None:
    """A device's events fire some time after the work was queued, and at another time on each rank."""

    def event(_: Any) -> Any:
        fires = time.monotonic() + float(os.environ["GUARD_LAB_EVENT_S"]) * random.uniform(1, 1.5)
        return SimpleNamespace(query=lambda: time.monotonic() >= fires)

    streams.Stream.event = event
