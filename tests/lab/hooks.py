"""`make hooks`: write the table of hooks in docs/internals.md from the Patch records."""

from __future__ import annotations

from sglang_guard.engine import (
    activation,
    board,
    confirmation,
    holding,
    judging,
    pages,
    preflight,
    sending,
    sharing,
    startup,
    tenancy,
    warmup,
    web,
)
from sglang_guard.engine.compat import cache
from tests.lab import figures


def render() -> str:
    receiver = type("KVReceiver", (), {})
    backend = [sending.backend_patch(type("KVSender", (), {})), judging.backend_patch(receiver)]
    backend += [*holding.patches(receiver), holding.DEFERRED_RELEASE, pages.FAKE_RECEIVER]
    trees = [sharing.fork_patch(f":RadixCache.{method}") for method in cache.FORKED]
    tenants = [*sharing.REQUEST_PATCHES, sharing.STORAGE_PATCH, *trees]
    processes = {
        "launcher": [*preflight.PATCHES, startup.patch(activation.run_scheduler), *board.PATCHES],
        "tokenizer": [*confirmation.TOKENIZER_PATCHES, *web.PATCHES, *tenancy.PATCHES, *warmup.TENANT_PATCHES],
        "scheduler": [*confirmation.SCHEDULER_PATCHES, *backend, *tenants],
    }
    rows = [[process, f"`{patch.name}`", patch.why] for process, patches in processes.items() for patch in patches]
    return figures.table(["Process", "Wrapped", "Purpose"], rows)


if __name__ == "__main__":
    figures.publish("internals.md", "hooks", render())
