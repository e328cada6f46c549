"""The weights in the keys of every cache tier, so that KV from other weights misses.

Their name goes in front of a request's extra_key, which the prefix cache, its host tier and storage all key by. A
worker that has never been updated and exports no KV needs none, so its KV events keep the hashes that routers predict.
"""

from __future__ import annotations

import hashlib
import re
from typing import Any

from sglang_guard.engine import compat
from sglang_guard.engine.compat import cache, slots
from sglang_guard.engine.compat.protocols import Req
from sglang_guard.engine.hooks import run
from sglang_guard.engine.hooks.patching import Function, hook, on_error
from sglang_guard.engine.hooks.rank import Rank
from sglang_guard.engine.hooks.records import attach_guard
from sglang_guard.engine.ownership.weights import Weights
from sglang_guard.engine.tenants import retention, setup
from sglang_guard.policy import receipt
from sglang_guard.policy.protections import Protection, active, by_mode, unavailable

_NAME = re.compile(r"guard-weights-[0-9a-f]+-[0-9a-f]+;")  # a caller's own key never ends so


class CacheKeys:
    def __init__(self, rank: Rank, weights: Weights) -> None:
        self._rank, self._weights, self._updates = rank, weights, 0
        self._exports, self._identity = bool(cache.exporter(rank.scheduler.server_args)), self._of_weights()
        self._names_all = self._exports and cache.storage_keeps_salt()
        weights.after_update.append(self._follow_update)

    def state(self) -> Protection:
        if self._weights.identity == receipt.UNKNOWN and self._rank.transfers:
            return unavailable(
                "The weights did not come from files or tensors that the guard can read. "
                "If the legs have the same, give both one --guard-weights-name."
            )
        for flag in cache.keyed_by_tokens(self._rank.scheduler.server_args):
            return unavailable(f"{flag} is not known to keep the weights in its keys. Empty it when they change.")
        by = "--guard-weights-name and SGLang's weight version" if self._weights.is_declared else "their contents"
        if self._rank.transfers:
            return by_mode(self._rank.settings, "receipt", f"Decode and the caches compare weights by {by}.")
        if self._weights.identity == receipt.UNKNOWN:
            return active("The guard cannot read the weights. Without --guard-weights-name no other worker's KV hits.")
        return active(f"The caches compare weights by {by}.")

    @hook(f"{compat.SCHEDULER}:Req.__init__")
    def init_req(self, original: Function, req: Req, *args: object, **kwargs: Any) -> None:
        """Put the names of the weights and of the adapter into a request's cache key."""
        if self._names_all or kwargs.get("extra_key"):  # or a caller could fill the cache of weights yet to come
            kwargs["extra_key"] = self._name(kwargs.get("lora_id")) + (kwargs.get("extra_key") or "")
        original(req, *args, **kwargs)

    @hook(f"{compat.SCHEDULER}:Req.build_rebootstrap_payload", called_in=compat.DECODE)
    def build_rebootstrap_payload(self, original: Function, *args: object, **kwargs: object) -> object:
        """Leave the weights' name out of the key when decode asks for a request again. Prefill adds its own."""
        payload = original(*args, **kwargs)
        return payload | {"extra_key": _NAME.sub("", payload.get("extra_key") or "") or None}

    @hook("sglang.srt.session.streaming_session:StreamingSession.find_active_slot")
    def find_active_slot(self, original: Function, sessions: Any, req: Req) -> object:
        """Compute a streaming session again for a turn with other weights, another adapter or another key."""
        if req.session is not None and req.session.streaming and req.to_finish is None and slots.row_of(req) is None:
            if getattr(req.session, "_guard", key := (req.extra_key, req.cache_salt)) != key:
                sessions.release_session(req.session.session_id)
            attach_guard(req.session, key)
        return original(sessions, req)

    @hook("sglang.srt.mem_cache.utils:get_native_hash", fixed_in="0.5.20")
    def get_native_hash(
        self, original: Function, token_ids: object, prior_digest: bytes | None, *args: object, **kwargs: object
    ) -> object:
        """Begin each chain of storage keys with the weights. Before 0.5.20 they are made from tokens alone."""
        if prior_digest is None and self._exports:
            key = getattr(token_ids, "extra_key", None) or ""
            named = key if _NAME.match(key) else self._name(None) + key
            prior_digest = hashlib.sha256(named.encode(errors="surrogatepass")).digest()
        return original(token_ids, prior_digest, *args, **kwargs)

    def _of_weights(self) -> str:
        """The weights' name. If they cannot be read, it holds only in this launch and until the next update."""
        known = self._weights.identity
        return f"{known:08x}" if known else setup.stamps().tag(b"%b %d" % (run.current().key.encode(), self._updates))

    def _name(self, adapter: str | None) -> str:
        return f"guard-weights-{self._identity}-{self._weights.adapters.get(adapter or '', 0):x};"

    @on_error("put new weights into the cache keys", None)
    def _follow_update(self) -> None:
        self._updates += 1
        before, self._identity = self._identity, self._of_weights()
        if self._identity == before:
            return
        self._names_all = True
        for req in self._rank.requests:
            if slots.row_of(req) is not None:  # it is running, so its KV will mix both weights
                retention.keep_out(req)
            else:
                req.extra_key = (req.extra_key or "") + self._name(req.lora_id)
        cache.forget_encoded_media()
