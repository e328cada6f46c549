"""The one interface of the front ends. Nothing outside this file branches on which one a worker has."""

from __future__ import annotations

import sys

from sglang_guard.engine import compat
from sglang_guard.engine.compat import front_ends
from sglang_guard.engine.compat.protocols import ServerArgs
from sglang_guard.engine.frontends import rust
from sglang_guard.engine.hooks import run
from sglang_guard.engine.hooks.rank import Rank
from sglang_guard.engine.hooks.run import FrontEnd
from sglang_guard.engine.peers.endings import Endings


class Adapter:
    """SGLang's Python tokenizer, with or without its HTTP server. The others say how they differ."""

    front_end = FrontEnd()

    def is_chosen(self, args: ServerArgs) -> bool:
        return True

    def obstacle(self, args: ServerArgs) -> str:
        """What keeps this configuration from being guarded, in words that can follow "a server with"."""
        if getattr(args, "enable_http2", False) and args.tokenizer_worker_num > 1:
            return "--enable-http2 and several tokenizer workers: those workers would load no hooks"
        return ""

    def tokenizers(self, args: ServerArgs) -> int:
        """How many processes of the first node must report that they take requests in."""
        return args.tokenizer_worker_num

    def port(self, args: ServerArgs) -> int:
        return args.port

    def needs_status_server(self, args: ServerArgs) -> bool:
        return not self.front_end.has_our_routes and args.node_rank == 0

    def before_scheduler(self) -> list[object]:
        """The objects with this front end's hooks in a scheduler's process, before the scheduler is built."""
        return []

    def in_scheduler(self, rank: Rank, endings: Endings) -> list[object]:
        """The objects with this front end's hooks in a scheduler's process, once the scheduler is ready."""
        return []


class Dynamo(Adapter):
    front_end = FrontEnd(name="dynamo", title="Dynamo", identity="a replaceable salt", has_our_routes=False)

    def is_chosen(self, args: ServerArgs) -> bool:
        return front_ends.DYNAMO in sys.modules

    def obstacle(self, args: ServerArgs) -> str:
        return ""

    def port(self, args: ServerArgs) -> int:
        return front_ends.dynamo_port() or args.port


class Grpc(Adapter):
    front_end = FrontEnd(name="grpc", title="smg's gRPC mode", identity="nothing", has_our_routes=False)

    def is_chosen(self, args: ServerArgs) -> bool:
        return not _is_encoder(args) and bool(
            getattr(args, "smg_grpc_mode", False) or getattr(args, "grpc_mode", False)
        )

    def obstacle(self, args: ServerArgs) -> str:
        return _without_a_key(args)

    def tokenizers(self, args: ServerArgs) -> int:
        return 1


class Rust(Adapter):
    front_end = FrontEnd(name="rust", title="Rust", identity="a salt", has_our_routes=False, checks_lengths=False)

    def is_chosen(self, args: ServerArgs) -> bool:
        return not _is_encoder(args) and bool(compat.upstream("sglang.srt.environ", "envs").SGLANG_RUST_SERVER.get())

    def obstacle(self, args: ServerArgs) -> str:
        if front_ends.rust_hears_of_aborts():
            return _without_a_key(args)
        return (
            "SGLANG_RUST_SERVER before SGLang 0.5.23: that front end never hears of a request that was ended in a queue"
        )

    def tokenizers(self, args: ServerArgs) -> int:
        return 1

    def needs_status_server(self, args: ServerArgs) -> bool:
        return args.node_rank == 0 or front_ends.node_listens()

    def before_scheduler(self) -> list[object]:
        return [rust.RustLimits(), rust.RustWarmups()]

    def in_scheduler(self, rank: Rank, endings: Endings) -> list[object]:
        listens = getattr(rank.scheduler, "rust_server", None) is not None
        return [rust.RustIntake(rank, endings)] if listens else []


_ADAPTERS = (Dynamo(), Grpc(), Rust(), Adapter())


def choose(args: ServerArgs) -> Adapter:
    return next(adapter for adapter in _ADAPTERS if adapter.is_chosen(args))


def current() -> Adapter:
    return next(adapter for adapter in _ADAPTERS if adapter.front_end == run.current().front_end)


def _without_a_key(args: ServerArgs) -> str:
    """Only SGLang's Python tokenizer lets the guard see each id before it reaches a scheduler."""
    if args.nnodes > 1 and compat.is_elastic(args):
        return "--elastic-ep-backend on several nodes and this front end: a client's id could pass for a command"
    return ""


def _is_encoder(args: ServerArgs) -> bool:
    """An encoder-only worker has servers of its own, and no KV."""
    return bool(getattr(args, "encoder_only", False))
