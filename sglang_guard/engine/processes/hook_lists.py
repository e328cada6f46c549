"""Every class with hooks, by the process that has them, and when they are in effect. `make hooks` lists their targets.

Those marked EARLY are wrapped as soon as SGLang imports that process's module: SGLang keeps references to some of their
targets, and a release that they do not fit should fail before the model loads. They are named as text, so that a worker
imports only what it uses.
"""

from __future__ import annotations

import pkgutil
from typing import NamedTuple

EARLY = True


class Listed(NamedTuple):
    name: str
    when: str
    is_early: bool = False

    def load(self) -> type:
        kind: type = pkgutil.resolve_name(f"sglang_guard.engine.{self.name}")
        return kind


LAUNCHER = (
    Listed("processes.preflight:Preflight", "always"),
    Listed("processes.preflight:NoRay", "with Ray"),
    Listed("processes.launcher:Launcher", "always"),
    Listed("processes.launcher:GrpcLauncher", "with gRPC"),
    Listed("frontends.sglang_http:TokenizerWorkers", "with the HTTP server"),
)

TOKENIZER = (
    Listed("processes.tokenizer:TokenizerStart", "always"),
    Listed("frontends.tokenizer:TokenizerGuard", "always", EARLY),
    Listed("tenants.aborts:OwnAborts", "always", EARLY),
    Listed("upstream_fixes.logprobs:RefusedLogprobs", "always", EARLY),
    Listed("frontends.warmups:Warmups", "with the HTTP server"),
    Listed("tenants.keys:HttpKeys", "with the HTTP server"),
    Listed("upstream_fixes.bad_values:OpenAIRequests", "with the HTTP server"),
    Listed("upstream_fixes.responses:FailedResponses", "with the HTTP server"),
    Listed("frontends.dynamo:DynamoWorker", "with Dynamo"),
    Listed("frontends.smg_grpc:GrpcStart", "with gRPC"),
    Listed("frontends.smg_grpc:GrpcRequests", "with gRPC"),
)

SCHEDULER = (
    Listed("processes.scheduler:SchedulerStart", "always"),
    Listed("processes.nodes:Announcement", "always"),
    Listed("frontends.rust:RustLimits", "with Rust"),
    Listed("frontends.rust:RustWarmups", "with Rust"),
    Listed("frontends.rust:RustIntake", "with a Rust listener"),
    Listed("capacity.admission:Admission", "always", EARLY),
    Listed("tenants.scheduler:Namespaces", "always", EARLY),
    Listed("tenants.retention:NoRetention", "always", EARLY),
    Listed("tenants.media:MediaShapes", "always, and in tokenizers"),
    Listed("tenants.scheduler:NoStorage", "with tenants"),
    Listed("tenants.scheduler:ForkedTrees", "with public prefixes"),
    Listed("copies.receipt.prefill:PrefillReceipts", "on prefill", EARLY),
    Listed("copies.withholding:Withholder", "on prefill, with drills"),
    Listed("copies.reservations:Reservations", "on decode", EARLY),
    Listed("copies.receipt.decode:DecodeReceipts", "on decode", EARLY),
    Listed("copies.kv_bytes.staging:Staging", "on decode, with a staging buffer"),
    Listed("copies.kv_bytes.restores:Restores", "on decode"),
    Listed("copies.kv_bytes.loads:Loads", "with HiCache"),
    Listed("copies.kv_bytes.storage_reads:StorageReads", "with HiCache"),
    Listed("copies.kv_bytes.storage_reads:UncheckedReads", "with HiCache"),
    Listed("ownership.weights:CheckpointFiles", "always"),
    Listed("ownership.weights:Weights", "always", EARLY),
    Listed("ownership.cache_keys:CacheKeys", "always"),
    Listed("ownership.steps:Steps", "with the ledger"),
    Listed("ownership.steps:Speculation", "with the ledger and drafts"),
    Listed("ownership.arrivals:DecodeArrivals", "with the ledger, on decode"),
    Listed("ownership.arrivals:HostTags", "with the ledger and HiCache"),
    Listed("ownership.findings:Findings", "with the ledger"),
    Listed("ownership.repair:Repair", "with the ledger"),
    Listed("ownership.side_stores:SideStores", "with a store beside the KV"),
    Listed("peers.aborts:Aborts", "always", EARLY),
    Listed("peers.endings:Endings", "on both legs", EARLY),
    Listed("peers.fences:PrefillFences", "on prefill"),
    Listed("peers.holds:DecodeHolds", "on decode", EARLY),
    Listed("peers.last_in_line:LastInLine", "on decode", EARLY),
    Listed("upstream_fixes.dead_ends:DeadEnds", "always", EARLY),
    Listed("upstream_fixes.cleared_rooms:ClearedRooms", "always", EARLY),
    Listed("upstream_fixes.sessions:Sessions", "always", EARLY),
    Listed("upstream_fixes.logprobs:SharedBatches", "always", EARLY),
    Listed("upstream_fixes.stalled_chunks:StalledChunks", "with a sliding window's pool"),
)


def early(process: tuple[Listed, ...]) -> list[type]:
    return [listed.load() for listed in process if listed.is_early]
