"""The nodes of one worker show each other, at start-up, that all their ranks are guarded alike."""

from __future__ import annotations

from datetime import timedelta

from sglang_guard.engine import compat
from sglang_guard.engine.boot import run
from sglang_guard.engine.boot.patching import StartupRefused
from sglang_guard.engine.compat.protocols import ServerArgs

_OTHER_NODES = timedelta(seconds=60)


def meet(args: ServerArgs, report: run.Report) -> list[run.Report]:
    """Swap reports and take the first node's key, through torch's store. A collective would hang on a stock node."""
    if args.nnodes == 1 or compat.is_elastic(args):
        return []
    import torch.distributed as dist

    store, node = dist.distributed_c10d._get_default_store(), args.node_rank + 1
    if dist.get_rank() == 0:
        store.set("sglang_guard/key", run.current().key)
    store.set(f"sglang_guard/{dist.get_rank()}", report.model_copy(update={"node": node}).model_dump_json())
    keys = [f"sglang_guard/{rank}" for rank in range(dist.get_world_size())]
    try:
        store.wait(keys, _OTHER_NODES)
    except RuntimeError:
        raise StartupRefused(
            "a rank on another node did not confirm its hooks. Start every node of a worker with the guard."
        ) from None
    run.update(key=store.get("sglang_guard/key").decode())
    everyone = [run.Report.model_validate_json(store.get(key)) for key in keys]
    if any((other.traits, other.public_page) != (report.traits, report.public_page) for other in everyone):
        # Their ranks would cache differently, and hang.
        raise StartupRefused("the nodes of this worker differ in the tenant source, its secret or the public prefixes.")
    return [other for other in everyone if other.node != node]
