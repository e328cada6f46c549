"""Weights for the lab's Llama: a fine-tune, LoRA adapters and an EAGLE draft; and a model with MTP."""

from __future__ import annotations

import base64
import itertools
import json
import pickle
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.lab.home import model_folder

_RANK = 8


def fine_tune(folder: Path) -> Path:
    """The same shapes and the same size of file, with other values in the attention's weights."""
    shutil.copytree(model_folder("llama"), folder)
    weights, random = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for name in filter(lambda name: "self_attn" in name, weights):
        weights[name] = weights[name] + weights[name].std() * torch.randn(weights[name].shape, generator=random)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def tensor_update() -> str:
    """One changed tensor, as /update_weights_from_tensor takes it."""
    name = "model.layers.0.self_attn.v_proj.weight"
    tensor = -load_file(model_folder("llama") / "model.safetensors")[name]
    return base64.b64encode(pickle.dumps([(name, tensor)])).decode()


def embeddings(tokens: Sequence[int]) -> list[list[float]]:
    rows = load_file(model_folder("llama") / "model.safetensors")["model.embed_tokens.weight"]
    return [rows[token].tolist() for token in tokens]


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


def draft(folder: Path, answers: Iterable[Sequence[int]]) -> Path:
    """A draft model that has learnt these answers by heart, as long as they have fewer tokens than it has dimensions.

    Its layer is the served model's first, so it has KV of its own, but adds nothing to the output. The projection that
    EAGLE puts first turns each token's embedding into the head's row for the next one.
    """
    config = json.loads((model_folder("llama") / "config.json").read_text())
    config |= {"architectures": ["LlamaForCausalLMEagle"], "num_hidden_layers": 1}
    served, size = load_file(model_folder("llama") / "model.safetensors"), config["hidden_size"]
    kept = (name for name in served if ".layers.0." in name and "input_layernorm" not in name)
    weights = {name.removeprefix("model."): served[name] for name in kept}
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        weights[f"layers.0.{name}.weight"].zero_()
    following = dict(pair for answer in answers for pair in itertools.pairwise(answer))
    tokens, wanted = served["model.embed_tokens.weight"][[*following]], served["lm_head.weight"][[*following.values()]]
    weights["fc.weight"] = torch.cat([(tokens.pinverse() @ wanted).T, torch.zeros(size, size)], dim=1)
    weights["fc.bias"] = torch.zeros(size)
    return _save(folder, "", config, weights)


def sparse_with_mtp(folder: Path) -> Path:
    """The incident's kind of model: latent attention, DSA's index, and a third layer that predicts one more token."""
    import transformers as hf

    config = hf.DeepseekV3Config.from_pretrained(model_folder("mla"))
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    config.update({"num_hidden_layers": 3, "q_lora_rank": 32, "moe_intermediate_size": 32, **experts})
    # Triton's attention knows only the latent sizes of real models.
    config.update({"kv_lora_rank": 256, "qk_rope_head_dim": 32, "head_dim": 32})
    config.qk_head_dim = config.qk_nope_head_dim + config.qk_rope_head_dim
    torch.manual_seed(0)
    hf.DeepseekV3ForCausalLM(config).save_pretrained(folder)
    hf.AutoTokenizer.from_pretrained(model_folder("mla")).save_pretrained(folder)
    weights, size = load_file(folder / "model.safetensors"), config.hidden_size
    weights |= {f"model.layers.2.{name}.weight": torch.ones(size) for name in ("enorm", "hnorm", "shared_head.norm")}
    weights["model.layers.2.eh_proj.weight"] = torch.eye(size, 2 * size)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    written = json.loads((folder / "config.json").read_text())
    written |= {"architectures": ["DeepseekV32ForCausalLM"], "num_hidden_layers": 2, "num_nextn_predict_layers": 1}
    written |= {"index_topk": 2048, "index_head_dim": 128, "index_n_heads": 2, "topk_method": "noaux_tc"}
    (folder / "config.json").write_text(json.dumps(written | {"scoring_func": "sigmoid"}))
    return folder


def _save(folder: Path, prefix: str, config: dict[str, object], weights: dict[str, torch.Tensor]) -> Path:
    folder.mkdir(parents=True)
    (folder / f"{prefix}config.json").write_text(json.dumps(config))
    save_file(weights, folder / f"{prefix}model.safetensors")
    return folder
