"""The notice routes of a prefill worker: its limits, and each leg's recent refusals.

Only decode knows its peer's address, so both legs post their notices here and follow the others'. The routes are new
ones, because an unknown key in SGLang's own /route breaks a stock decode.
"""

from __future__ import annotations

import functools
from dataclasses import asdict

from sglang_guard.engine.hooks import run
from sglang_guard.engine.peer_routes import LONG_POLL_S, Changes, Json, NotReady, Route
from sglang_guard.policy.notice import Notice, NoticeLog
from sglang_guard.policy.releases import FORMAT

PATH = f"/guard/v{FORMAT}/notices"


class NoticeServer:
    def __init__(self) -> None:
        self._log, self._changes = NoticeLog(), Changes()
        self.routes = [Route("POST", PATH, self._post), Route("GET", PATH, self._follow)]

    async def _post(self, body: Json) -> None:
        self._log.post(Notice.parse(body))
        self._changes.announce()

    async def _follow(self, query: Json) -> Json:
        """Answer with the notices after the follower's last one, waiting for one if there is none."""
        log, after = self._log, 0
        if query.get("boot") == log.boot:
            after = int(query.get("after", ""))
            await self._changes.wait_until(lambda: log.last != after, LONG_POLL_S)
        node = {**self._node}
        node["refuses_longer"] &= run.current().settings.enforces("admission")
        return {"boot": log.boot, "after": log.last, "node": node, "notices": list(map(asdict, log.after(after)))}

    @functools.cached_property
    def _node(self) -> Json:
        schedulers, tokenizers = run.reports("scheduler"), run.reports("tokenizer")
        if not (tokenizers and schedulers and all(report.limits for report in schedulers)):
            raise NotReady
        return {
            "input_limit": run.limits().input_limit,
            "refuses_longer": not tokenizers[0].truncates,
            "traits": tokenizers[0].traits,
        }
