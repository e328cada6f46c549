"""The nodes of one worker show each other, at start-up, that all their ranks are guarded alike.

Nodes may become ready minutes apart, so silence at that point does not tell a stock node from a slow one. Each guarded
rank therefore announces itself in torch's store before SGLang forms its first group of ranks, which waits for all of
them. A rank that has not announced itself by the time that another is ready has no guard.
"""

from __future__ import annotations

import time
from datetime import timedelta

from sglang_guard.engine import compat
from sglang_guard.engine.compat.protocols import ServerArgs
from sglang_guard.engine.hooks import run
from sglang_guard.engine.hooks.patching import Function, StartupRefused, hook

_GROUPS = "sglang.srt.distributed.parallel_state"
_ANNOUNCEMENT_PATIENCE = timedelta(seconds=10)
_LOOK_AGAIN_S = 0.2


class Announcement:
    @hook(f"{_GROUPS}:init_world_group", called_in=_GROUPS)
    def init_world_group(self, original: Function, *args: object, **kwargs: object) -> object:
        """Tell the ranks of other nodes that this one is guarded, before it loads the model."""
        import torch.distributed as dist

        dist.distributed_c10d._get_default_store().set(f"sglang_guard/guarded/{dist.get_rank()}", "yes")
        return original(*args, **kwargs)


def meet(args: ServerArgs, report: run.Report) -> list[run.Report]:
    """Swap reports and take the first node's keys, through torch's store."""
    if args.nnodes == 1 or compat.is_elastic(args):
        return []
    import torch.distributed as dist

    store, node, ranks = dist.distributed_c10d._get_default_store(), args.node_rank + 1, range(dist.get_world_size())
    try:
        store.wait([f"sglang_guard/guarded/{rank}" for rank in ranks], _ANNOUNCEMENT_PATIENCE)
    except RuntimeError:
        raise StartupRefused(
            "a rank on another node did not confirm its hooks. Start every node of a worker with the guard."
        ) from None
    if dist.get_rank() == 0:
        store.set("sglang_guard/key", run.current().key)
        store.set("sglang_guard/peer_key", f"={run.current().peer_key}")  # only the first node needs an --api-key
    store.set(f"sglang_guard/{dist.get_rank()}", report.model_copy(update={"node": node}).model_dump_json())
    _wait_for_all_ranks()
    keys = [f"sglang_guard/{rank}" for rank in ranks]
    run.update(key=store.get("sglang_guard/key").decode(), peer_key=store.get("sglang_guard/peer_key").decode()[1:])
    everyone = [run.Report.model_validate_json(store.get(key)) for key in keys]
    if any((other.traits, other.public_page) != (report.traits, report.public_page) for other in everyone):
        # Ranks with different namespaces would find different prefixes in their caches, and hang.
        raise StartupRefused("the nodes of this worker differ in the tenant source, its secret or the public prefixes.")
    return [other for other in everyone if other.node != node]


def _wait_for_all_ranks() -> None:
    """Wait in a collective, which fails as soon as a rank's process ends.

    It would hang on a stock node, so the announcements must have been checked first.
    """
    import torch.distributed as dist

    try:
        everyone = dist.barrier(compat.upstream(_GROUPS, "get_world_group")().cpu_group, async_op=True)
        while not everyone.is_completed():
            # A rank that refuses to start does not come. Its launcher ends it once its neighbours have reported.
            if problems := [other.problem for other in run.reports("scheduler") if other.problem]:
                raise StartupRefused(problems[0].removeprefix("sglang-guard: "))
            time.sleep(_LOOK_AGAIN_S)
        everyone.wait()
    except RuntimeError:
        raise StartupRefused("a rank on another node ended before it was ready. That node's log says why.") from None
