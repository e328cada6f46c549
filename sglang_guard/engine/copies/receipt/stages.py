"""Agreement between decode's pipeline stages, each of which receives its own layers and its own metadata row.

SGLang's all-reduce spans one stage, and a collective across stages would block the pipeline. So each rank leaves its
finding in torch's store, and has none to report until its counterparts in the other stages have left theirs.
"""

from __future__ import annotations

from sglang_guard.engine.compat.protocols import Req
from sglang_guard.engine.hooks.patching import on_error
from sglang_guard.engine.hooks.records import ReceiverRecord


class Stages:
    def __init__(self, ranks: list[int]) -> None:
        import torch.distributed as dist

        self._store, self._ranks, self._own = dist.distributed_c10d._get_default_store(), ranks, dist.get_rank()

    @on_error("compare findings between pipeline stages", 0)  # the code of a hand-off that was not checked
    def worst(self, req: Req, incoming: ReceiverRecord, code: int) -> int | None:
        """The lowest of the stages' codes, or None until each has one."""
        if not incoming.published:
            self._store.set(_key(req, self._own), str(code))
            incoming.published = True
        if incoming.of_all_stages is None and self._store.check(keys := [_key(req, rank) for rank in self._ranks]):
            incoming.of_all_stages = min(map(int, self._store.multi_get(keys)))
        return incoming.of_all_stages

    @on_error("forget a request's findings", None)
    def forget(self, req: Req, incoming: ReceiverRecord, failed: bool) -> None:
        """Delete a request's findings from the store. Stages commit in order, so the last one reads them last."""
        if incoming.published and (failed or self._own == self._ranks[-1]):
            for rank in [self._own] if failed else self._ranks:
                self._store.delete_key(_key(req, rank))


def _key(req: Req, rank: int) -> str:
    return f"sglang_guard/finding/{req.bootstrap_room}/{rank}"
