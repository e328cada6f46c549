"""Each scheduler and tokenizer process confirms its hooks, and reports its limits, before it serves."""

from __future__ import annotations

import contextlib
import json
import os
from dataclasses import replace
from datetime import timedelta
from typing import Any

from xxhash import xxh3_64_hexdigest

from sglang_guard.engine import (
    compat,
    door,
    fence,
    front,
    judging,
    pages,
    patching,
    preflight,
    run,
    sending,
    sharing,
    tenancy,
    tenant_setup,
)
from sglang_guard.engine.patching import Function, Patch, StartupRefused
from sglang_guard.policy import receipt

_OTHER_NODES = timedelta(seconds=60)
_SAMPLE_TEXT = "The quick brown fox, 12345 times:\n\tnaïve 世界  <b>"


def announce() -> None:
    """Put this scheduler on record, so that the launcher notices if it never confirms."""
    run.publish(run.Report("scheduler", os.getpid()))


def _confirm_scheduler(original: Function) -> Function:
    def get_init_info(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not run.current().folder:
            raise RuntimeError("sglang-guard: this scheduler was not launched by a guarded SGLang engine")
        report = run.Report("scheduler", os.getpid())
        try:
            preflight.check(self.server_args)
            backend = [*_hook_backend(self), *pages.prepare(self)]
            hooks = patching.confirm([*scheduler_patches(), *backend])
            report = replace(report, hooks=hooks, limits=compat.limits(self), traits=sharing.prepare(self))
            door.prepare(self, report.limits)
            for remote in _other_nodes(self.server_args, report):
                run.publish(remote)
        except StartupRefused as refusal:
            # The launcher prints it last. Exiting here would hang on the transfer engine's threads.
            report = replace(report, problem=str(refusal))
        run.publish(report)
        return original(self, *args, **kwargs)

    return get_init_info


def _hook_backend(scheduler: Any) -> list[Patch]:
    """Hook the transfer back end, which is known only now, and return its patches."""
    role = compat.role(scheduler)
    if role == "ordinary" or scheduler.transfer_backend.value == "fake":
        return []
    row = scheduler.disagg_metadata_buffers.bootstrap_room[0]
    if (row.numel(), row.element_size()) != (1 + receipt.CELLS, 8):
        patching.require(["a row of MetadataBuffers.bootstrap_room is no longer 8 cells of 64 bits"])
    if role == "prefill":
        patches = [sending.backend_patch(compat.transfer_class(scheduler, "SENDER"))]
    else:
        patches = [judging.backend_patch(compat.transfer_class(scheduler, "RECEIVER"))]
    patching.apply(patches)
    return patches


def _other_nodes(args: Any, report: run.Report) -> list[run.Report]:
    """Swap reports through torch's store. A collective would hang on a node that has no guard."""
    if args.nnodes == 1 or getattr(args, "elastic_ep_backend", None):  # elastic ranks join at any time
        return []
    import torch.distributed as dist

    store = dist.distributed_c10d._get_default_store()
    store.set(f"sglang_guard/{dist.get_rank()}", replace(report, node=args.node_rank + 1).dumps())
    keys = [f"sglang_guard/{rank}" for rank in range(dist.get_world_size())]
    try:
        store.wait(keys, _OTHER_NODES)
    except RuntimeError:
        raise StartupRefused(
            "a rank on another node did not confirm its hooks. Start every node of a worker with the guard."
        ) from None
    everyone = [run.Report.loads(store.get(key)) for key in keys]
    if any(other.traits != report.traits for other in everyone):  # their ranks would cache differently, and hang
        raise StartupRefused("the nodes of this worker differ in the tenant source, its secret or the public prefixes.")
    return [other for other in everyone if other.node != args.node_rank + 1]


def _confirm_tokenizer(original: Function) -> Function:
    def initialize_templates(self: Any, tokenizer_manager: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, tokenizer_manager, *args, **kwargs)
        if tenant_setup.is_on():
            tenancy.prepare(tokenizer_manager, self)
        run.publish(
            run.Report(
                "tokenizer",
                os.getpid(),
                hooks=patching.confirm(tokenizer_patches()),
                traits=_traits(tokenizer_manager, self),
                truncates=bool(tokenizer_manager.allow_auto_truncate),
            )
        )
        return result

    return initialize_templates


def _traits(manager: Any, templates: Any) -> dict[str, Any]:
    """What decides how a request turns into tokens. Used to explain a refusal, never to cause one."""

    def digest(*values: Any) -> str:
        return xxh3_64_hexdigest(json.dumps(values, sort_keys=True, default=str).encode())

    traits: dict[str, Any] = {"context length": manager.model_config.context_len}
    tokenizer = manager.tokenizer
    with contextlib.suppress(Exception):  # there may be no tokenizer, or one of a model's own making
        traits["chat template"] = digest(templates.chat_template_name, tokenizer.chat_template)
    with contextlib.suppress(Exception):
        traits["tokenizer"] = digest(tokenizer.get_vocab(), tokenizer.encode(_SAMPLE_TEXT))
    if tenant_setup.is_on():
        traits["tenant secret"] = tenant_setup.current().secret.fingerprint()
    return traits


def scheduler_patches() -> list[Patch]:
    return [*SCHEDULER_PATCHES, *sharing.patches()]


def tokenizer_patches() -> list[Patch]:
    return [*TOKENIZER_PATCHES, *(tenancy.PATCHES if tenant_setup.is_on() else [])]


SCHEDULER_PATCHES = [
    Patch(
        f"{compat.SCHEDULER}:Scheduler.get_init_info",
        _confirm_scheduler,
        "Confirm this rank's hooks and report its pool",
        ("self",),
        called_in=compat.SCHEDULER,
    ),
    *door.PATCHES,
    *fence.PATCHES,
    *sending.PATCHES,
    *judging.PATCHES,
]
TOKENIZER_PATCHES = [
    Patch(
        f"{compat.ENGINE}:TemplateManager.initialize_templates",
        _confirm_tokenizer,
        "Confirm this tokenizer's hooks",
        ("self", "tokenizer_manager"),
        called_in=compat.ENGINE,
    ),
    *front.PATCHES,
]
