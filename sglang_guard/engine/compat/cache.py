"""What differs between releases in the prefix cache: which tiers keep a salt, and which trees can be forked."""

from __future__ import annotations

import functools
import importlib.resources
import re
from collections.abc import Iterator
from typing import Any

from sglang_guard.engine import compat
from sglang_guard.engine.compat.protocols import Scheduler, ServerArgs

RADIX = "sglang.srt.mem_cache.radix_cache"
UNIFIED = "sglang.srt.mem_cache.unified_radix_cache"
CHAT = "sglang.srt.entrypoints.openai.protocol"

# These trees reach their nodes only through the methods in FORKED, with the Python core and with the Rust one.
_FORKABLE = ("RadixCache", "PureSWARadixCache", "UnifiedRadixCache")
FORKED = ("match_prefix", "insert", "touch_prefix", "_match_tree")  # the last two came with 0.5.22
_WALK = re.compile(r"\.(tree_core\.(match_prefix|begin_insert)|_(match_prefix|insert)_helper)\(")
# These fields change a prompt's KV, or say something of its sender. A request with any of them shares no public prefix,
# or a tenant could put KV of its own making there. A LoRA adapter is in the key, and so has its own copy of a prefix.
_NOT_PLAIN = (
    *("input_embeds", "positional_embed_overrides", "mm_inputs", "token_type_ids", "multi_item_delimiter_indices"),
    *("decision_layout", "session_params", "extra_key"),
)


def _source(path: str) -> str:
    """The text of a file in mem_cache/. The launcher asks before SGLang is ready to import it."""
    source = importlib.resources.files("sglang").joinpath(f"srt/mem_cache/{path}")
    return source.read_text(encoding="utf-8") if source.is_file() else ""


@functools.cache
def _mentions(path: str, word: str) -> bool:
    return word in _source(path)


def storage_keeps_salt() -> bool:
    """Before 0.5.20 HiCache's storage keys are made from tokens alone."""
    return _mentions("utils.py", "def storage_namespace_seed(")


def _flags(args: ServerArgs, *names: str) -> Iterator[str]:
    for name in names:
        if value := getattr(args, name, None):
            yield f"--{name.replace('_', '-')}" + (f" {value}" if name.endswith("_backend") else "")


def exporter(args: ServerArgs) -> str:
    """The flag with which KV can leave this process, or nothing. HiCache can be given a storage tier at any time."""
    tiers = ("enable_hierarchical_cache", "enable_unified_cache_external_linker", "enable_lmcache")
    return next(_flags(args, *tiers, "disaggregation_decode_enable_offload_kvcache"), "")


def keyed_by_tokens(args: ServerArgs) -> Iterator[str]:
    """The caches that make keys of their own, and are not known to put a request's extra_key into them."""
    return _flags(args, "enable_lmcache", "enable_flexkv", "radix_cache_backend")


def forget_encoded_media() -> None:
    if (encoded := importlib.import_module("sglang.srt.managers.mm_schedule").embedding_cache) is not None:
        encoded.clear()


def salt_losers(args: ServerArgs) -> Iterator[str]:
    """Each part of this configuration that would not keep namespaces apart, with the reason.

    The storage tiers that pass were judged by their source. Only the file tier has been run.
    """
    blind = ["enable_flexkv"]
    if not storage_keeps_salt():
        blind += ["hicache_storage_backend", "enable_unified_cache_external_linker"]
    if not _mentions("storage/lmcache/lmcache_unified_radix_cache.py", "build_cache_salt("):
        blind += ["enable_lmcache"]
    for flag in _flags(args, *blind):
        yield f"{flag}, which finds KV by its tokens alone"
    for flag in _flags(args, "radix_cache_backend"):
        yield f"{flag}, which is not known to keep a cache salt"
    cpp = getattr(compat.upstream("sglang.srt.environ", "envs"), "SGLANG_EXPERIMENTAL_CPP_RADIX_TREE", None)
    if cpp is not None and cpp.get():
        yield "SGLANG_EXPERIMENTAL_CPP_RADIX_TREE, which fails on any cache salt"


def tree(scheduler: Scheduler) -> Any:
    """The prefix cache itself. Up to 0.5.21 streaming sessions may wrap it."""
    return getattr(scheduler.tree_cache, "inner", scheduler.tree_cache)


def sharing_obstacle(scheduler: Scheduler) -> str:
    """Why this scheduler cannot share public prefixes, or nothing. Its tenants are then fully isolated.

    The number that forks a key means something only in this process, so no key may leave it.
    """
    if flag := exporter(scheduler.server_args) or next(_flags(scheduler.server_args, "kv_events_config"), ""):
        return f"{flag} can take cache keys out of this process"
    name = type(tree(scheduler)).__name__
    if name not in _FORKABLE:
        return f"the prefix cache is a {name}"
    for method in _unforked_walks("unified_radix_cache.py" if name == "UnifiedRadixCache" else "radix_cache.py"):
        return f"the prefix cache is also searched by {method}, which the guard does not know"
    return ""


def _unforked_walks(path: str) -> Iterator[str]:
    """The methods that search the tree without the guard's fork.

    Such a method would miss what a forked one has just inserted, and SGLang's scheduler exits on that.
    """
    for method in _source(path).split("\n    def ")[1:]:
        if (name := method.partition("(")[0]) not in FORKED and _WALK.search(method):
            yield name


def has_own_embeddings(req: Any) -> bool:
    """Whether a request's KV depends on more than its tokens, media and adapter, which are all that its key holds."""
    own = req.input_embeds, req.positional_embed_overrides, req.multi_item_delimiter_indices
    return any(each is not None for each in own)


def is_plain(tokenized: object) -> bool:
    """Whether this is a generation whose KV depends only on its tokens and its adapter."""
    return (
        hasattr(tokenized, "cache_salt")
        and all(getattr(tokenized, name, None) is None for name in _NOT_PLAIN)
        and getattr(tokenized, "bidir_prefix_len", -1) < 0
    )
