"""A tiny mixture of experts, and requests for the experts that it routed each token to."""

from __future__ import annotations

import base64
from pathlib import Path
from typing import Any

import numpy as np

from tests.lab import home
from tests.lab.cluster.client import Reply, greedy
from tests.lab.faults.local_copies import Server, ask
from tests.lab.install import models

FLAG = "--enable-return-routed-experts"
_TOP_K = 4
Row = tuple[int, ...]  # one token's experts in each layer
BLANK: Row = (0,) * 2 * _TOP_K


def build(folder: Path) -> str:
    """Write a two-layer Qwen3-MoE. It has so many experts that two tokens hardly ever get the same row."""
    import transformers as hf

    config = hf.Qwen3MoeConfig(
        **models._TINY, head_dim=16, num_experts=16, num_experts_per_tok=_TOP_K, moe_intermediate_size=32
    )
    models._save(hf.Qwen3MoeForCausalLM, config, folder, home.model_folder("llama"))
    return str(folder)


def only_this_model(release: str) -> dict[str, str]:
    """Importing every other model's code takes seconds."""
    names = (file.stem for file in (home.release_folder(release) / "sglang/srt/models").glob("*.py"))
    return {"SGLANG_DISABLED_MODEL_ARCHS": ",".join(name for name in names if name != "qwen3_moe")}


def rows_of(reply: Reply) -> list[Row]:
    reply.tokens  # noqa: B018 - raises unless it was served
    packed = base64.b64decode(reply.json()["meta_info"]["routed_experts"])
    return [tuple(row) for row in np.frombuffer(packed, np.int32).reshape(-1, len(BLANK)).tolist()]


def routed(server: Server, ids: list[int], new_tokens: int = 6, **fields: Any) -> list[Row]:
    return rows_of(ask(server, greedy(ids, new_tokens, return_routed_experts=True, **fields)))
