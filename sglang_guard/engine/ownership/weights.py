"""Which weights and adapters a rank has, as receipts and cache keys name them. It follows SGLang's live updates.

While an update has reached only one leg, their hand-offs get 500. Weights from object storage, from another instance,
or written by a peer straight into the parameters cannot be sampled, and are not compared.

With --guard-weights-name, the identity is that name and SGLang's weight_version, and adapters go by their names. After
an update without a weight_version, it falls back to what can be told of the contents.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from sglang_guard.engine import compat
from sglang_guard.engine.compat import messages
from sglang_guard.engine.compat.protocols import Req, Tensor
from sglang_guard.engine.hooks.patching import Function, hook, on_error
from sglang_guard.engine.hooks.rank import Rank
from sglang_guard.engine.ownership import checkpoints
from sglang_guard.policy import weights
from sglang_guard.policy.weights import Samples

_LOADERS = "sglang.srt.model_loader.loader"
_UPDATER = f"{compat.WEIGHTS}:SchedulerWeightUpdaterManager"


class CheckpointFiles:
    def __init__(self) -> None:
        self.found: dict[str, tuple[str, list[str]]] = {}  # by the model's name or path: its folder and weights

    @hook(f"{_LOADERS}:DefaultModelLoader._prepare_weights", called_in=_LOADERS)
    @hook(f"{_LOADERS}:RunaiModelStreamerLoader._prepare_weights", optional=True)
    def prepare_weights(
        self, original: Function, loader: object, model_name_or_path: str, *args: object, **kwargs: object
    ) -> Any:
        """Note which files SGLang loads for a model, so that the guard can identify its weights."""
        prepared = original(loader, model_name_or_path, *args, **kwargs)
        self.found[model_name_or_path] = prepared[0], list(prepared[1])
        return prepared


files = CheckpointFiles()  # of this process; it is at work before the model loads


class Weights:
    def __init__(self, rank: Rank) -> None:
        self.after_update: list[Callable[[], None]] = []
        self._scheduler = rank.scheduler
        self._args = rank.scheduler.server_args
        self._name = rank.settings.weights_name
        self._samples: Samples | None = None
        self._config: dict[str, object] = {}
        self.adapters: dict[str, int] = {}  # by SGLang's id, which each worker makes up
        self._tensors_seen = self._tensors_before_session = 0
        self.is_declared = bool(self._name)
        if self.is_declared:
            self.identity = weights.declared(self._name, str(self._args.weight_version))
        else:
            self._read(rank.scheduler.model_config.model_path)
            self.identity = weights.identity(self._samples, self._config)
        self._note_adapters()

    def adapter_of(self, req: Req) -> int:
        """The short hash of a request's adapter. Zero without one, and on a server without LoRA."""
        adapter = req.lora_id
        return 0 if adapter is None or not self.adapters else self.adapters[adapter]

    @hook(*(f"{_UPDATER}.update_weights_from_{source}" for source in ("disk", "distributed", "tensor", "ipc")))
    @hook(f"{_UPDATER}.plugin_weight_update", optional=True)
    def update(self, original: Function, updater: object, recv_req: Any) -> object:
        """Follow a live update of the weights, even one that fails halfway."""
        before = self._tensors_seen
        with self._watching():
            result = original(updater, recv_req)
        succeeded, seen = result.success, self._tensors_seen > before
        if succeeded and hasattr(recv_req, "model_path"):
            self._read(recv_req.model_path)
        elif succeeded and not seen:  # they went straight into the parameters
            self._samples = None
        if succeeded or seen:
            self._changed(getattr(recv_req, "weight_version", None) if succeeded else None)
        return result

    @hook(f"{_UPDATER}.begin_weight_update", optional=True)
    def begin_session(self, original: Function, *args: object) -> object:
        """From 0.5.21, note where a series of weight updates begins."""
        self._tensors_before_session = self._tensors_seen
        return original(*args)

    @hook(f"{_UPDATER}.end_weight_update", optional=True)
    def end_session(self, original: Function, updater: object, recv_req: Any) -> object:
        """Count the weights as unknown if a series of updates showed no tensor: a peer has written the parameters."""
        result = original(updater, recv_req)
        if result.success and self._tensors_seen == self._tensors_before_session:
            self._samples = None
            self._changed(getattr(recv_req, "weight_version", None))
        return result

    @hook(f"{compat.SCHEDULER}:Scheduler.load_lora_adapter")
    @hook(f"{compat.SCHEDULER}:Scheduler.load_lora_adapter_from_tensors")
    def load_adapter(self, original: Function, *args: object) -> object:
        """Identify a LoRA adapter as soon as it is loaded, before its files can change."""
        result = original(*args)
        self._note_adapters()
        return result

    def _changed(self, version: str | None) -> None:
        self.is_declared = bool(self._name) and version is not None
        if self.is_declared:
            self.identity = weights.declared(self._name, str(version))
        else:
            self.identity = weights.identity(self._samples, self._config)
        for follower in self.after_update:
            follower()

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        """Sample each tensor that passes into the model, in place of the checkpoint's tensor of that name."""
        model = self._scheduler.tp_worker.model_runner.model
        load = model.load_weights

        def sampled(tensors: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
            for name, tensor in tensors:
                self._tensors_seen += 1
                if self._samples is not None and not self._sample(self._samples, name, tensor):
                    self._samples = None
                yield name, tensor

        def load_weights(weights: Iterable[tuple[str, Any]], *args: object, **kwargs: object) -> object:
            return load(list(sampled(weights)) if isinstance(weights, list) else sampled(weights), *args, **kwargs)

        model.load_weights = load_weights
        try:
            yield
        finally:
            model.load_weights = load

    @on_error("sample a tensor", False)
    def _sample(self, samples: Samples, name: str, tensor: Tensor) -> bool:
        samples[name] = checkpoints.of_tensor(tensor)
        return True

    @on_error("identify the weights", None)
    def _read(self, model: str) -> None:
        self._samples = None
        folder, paths = files.found.get(model, ("", []))
        if paths and Path(folder).is_dir():  # and so not in object storage
            # A live update keeps the configuration that the model was built with.
            self._config = self._config or _rope(Path(folder), self._args.json_model_override_args)
            self._samples = checkpoints.of_files(paths)

    def _note_adapters(self) -> None:
        for adapter, ref in (messages.adapters(self._scheduler) or {}).items():
            if adapter not in self.adapters:
                samples = None if self._name else _of_adapter(ref.lora_path)
                self.adapters[adapter] = weights.identity(samples, {}) or weights.declared(ref.lora_name)


def _rope(folder: Path, overrides: str | None) -> dict[str, object]:
    """The rotary embedding's settings. They are read as written, since each release of transformers rewrites them."""
    file = folder / "config.json"
    config = json.loads(file.read_bytes() if file.exists() else "{}") | json.loads(overrides or "{}")
    config |= config.get("text_config") or {}
    return {"rope": {name: value for name, value in config.items() if name.startswith("rope_") and value is not None}}


@on_error("identify an adapter by its contents", None)
def _of_adapter(path: str) -> Samples | None:
    """An adapter that was loaded from tensors has no files, and goes by its name."""
    return checkpoints.of_files(files.found[path][1]) if path in files.found else None
