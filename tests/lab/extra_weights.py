"""Random weights that go with the lab's Llama: LoRA adapters and an EAGLE draft model."""

from __future__ import annotations

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.lab.home import model_folder

_RANK = 8


def adapter(folder: Path, seed: int) -> Path:
    """An adapter of the attention's inputs, so that it changes the KV."""
    targets, random, weights = ["q_proj", "k_proj", "v_proj"], torch.Generator().manual_seed(seed), {}
    for name, base in load_file(model_folder("llama") / "model.safetensors").items():
        if name.split(".")[-2] in targets:
            stem, (outputs, inputs) = f"base_model.model.{name.removesuffix('.weight')}", base.shape
            weights[f"{stem}.lora_A.weight"] = 0.2 * torch.randn(_RANK, inputs, generator=random)
            weights[f"{stem}.lora_B.weight"] = 0.2 * torch.randn(outputs, _RANK, generator=random)
    config = {"peft_type": "LORA", "r": _RANK, "lora_alpha": _RANK, "target_modules": targets}
    return _save(folder, "adapter_", config, weights)


def draft(folder: Path) -> Path:
    """The served model's first layer, behind the projection that EAGLE puts first."""
    config = json.loads((model_folder("llama") / "config.json").read_text())
    config |= {"architectures": ["LlamaForCausalLMEagle"], "num_hidden_layers": 1}
    served, size = load_file(model_folder("llama") / "model.safetensors"), config["hidden_size"]
    kept = (name for name in served if ".layers.0." in name and "input_layernorm" not in name)
    weights = {name.removeprefix("model."): served[name] for name in kept}
    weights["fc.weight"] = 0.2 * torch.randn(size, 2 * size, generator=torch.Generator().manual_seed(0))
    return _save(folder, "", config, weights)


def _save(folder: Path, prefix: str, config: dict[str, object], weights: dict[str, torch.Tensor]) -> Path:
    folder.mkdir(parents=True)
    (folder / f"{prefix}config.json").write_text(json.dumps(config))
    save_file(weights, folder / f"{prefix}model.safetensors")
    return folder
