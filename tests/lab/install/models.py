"""`python -m tests.lab.install.models`: make the tests' tiny random models and their tokenizer, with no download."""

from __future__ import annotations

import itertools
import json
import re
from collections import Counter
from pathlib import Path

import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers, trainers  # type: ignore[import-untyped]

from sglang_guard.inspect.probe import prompts
from tests.lab.home import model_folder

_VOCABULARY = 49152
_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *(f"<|reserved_{number}|>" for number in range(3, 17))]
_EVERYDAY = "rain snow mild hills coast rivers mountains tomorrow briefly cite"  # which source code lacks
_COMMON = 3  # a word that occurs this often gets a token of its own
_CHATML = (
    "{% if messages[0]['role'] != 'system' %}"
    "{{ '<|im_start|>system\\nYou are a helpful assistant.<|im_end|>\\n' }}"
    "{% endif %}"
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_TINY = {
    "vocab_size": _VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
    "tie_word_embeddings": False,
    # Large weights make the next token depend on the whole context.
    "initializer_range": 0.2,
}


def write_tokenizer(folder: Path) -> None:
    """Write a byte-level BPE, learnt from the words in the source of transformers.

    That is English which every lab has, and the pinned version makes it the same in each.
    """
    counts = Counter(dict.fromkeys([*_EVERYDAY.split(), *prompts.PLAIN, *itertools.chain(*prompts.TOPICS)], _COMMON))
    for file in Path(hf.__file__).parent.rglob("*.py"):
        counts.update(map(str.lower, re.findall(r"[A-Z]?[a-z]+", file.read_text(encoding="utf-8"))))
    lines = (
        f"{form} {form}\n" * min(counts[word], _COMMON) for word in sorted(counts) for form in (word, word.title())
    )
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=_VOCABULARY, special_tokens=_SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    learner.train_from_iterator(lines, trainer)
    learnt = json.loads(learner.to_str())["model"]
    hf.GPT2Tokenizer(
        vocab=learnt["vocab"],
        merges=[tuple(pair) for pair in learnt["merges"]],
        unk_token=_SPECIAL[0],
        bos_token=_SPECIAL[1],
        eos_token=_SPECIAL[2],
        pad_token=_SPECIAL[2],
        extra_special_tokens=_SPECIAL[3:],
        chat_template=_CHATML,
        model_max_length=8192,
    ).save_pretrained(folder)


def _save(model: type[hf.PreTrainedModel], config: hf.PreTrainedConfig, folder: Path, tokenizer: Path) -> None:
    torch.manual_seed(0)
    model(config).save_pretrained(folder)
    hf.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)


def llama(folder: Path, tokenizer: Path) -> None:
    """Write a Llama with grouped-query attention."""
    _save(hf.LlamaForCausalLM, hf.LlamaConfig(**_TINY), folder, tokenizer)


def mla(folder: Path, tokenizer: Path) -> None:
    """Write a DeepSeek-V3 with latent attention and dense layers only."""
    config = hf.DeepseekV3Config(
        **_TINY | {"num_key_value_heads": 4},
        first_k_dense_replace=2,
        moe_layer_freq=1,
        q_lora_rank=None,
        kv_lora_rank=32,
        qk_nope_head_dim=16,
        qk_rope_head_dim=16,
        v_head_dim=16,
        # On a CPU, SGLang builds this model's rotary embedding only with YaRN scaling.
        rope_parameters={
            "rope_type": "yarn",
            "rope_theta": 10000.0,
            "factor": 2.0,
            "original_max_position_embeddings": 1024,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
    )
    _save(hf.DeepseekV3ForCausalLM, config, folder, tokenizer)


def sliding_window(folder: Path, tokenizer: Path) -> None:
    """Write a dense Mellum with one sliding-window layer and one full-attention layer."""
    config = hf.MellumConfig(
        **_TINY,
        head_dim=16,
        sliding_window=32,
        layer_types=["sliding_attention", "full_attention"],
        mlp_layer_types=["dense", "dense"],
    )
    _save(hf.MellumForCausalLM, config, folder, tokenizer)


def mamba(folder: Path, tokenizer: Path) -> None:
    """Write an LFM2 whose convolution layer keeps its state in SGLang's Mamba pool."""
    config = hf.Lfm2Config(**_TINY, layer_types=["conv", "full_attention"], block_auto_adjust_ff_dim=False)
    _save(hf.Lfm2ForCausalLM, config, folder, tokenizer)


def multimodal(folder: Path, tokenizer: Path) -> None:
    """Write a Qwen2-VL that turns a 56x56 image into four tokens."""
    marks = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    words = hf.AutoTokenizer.from_pretrained(tokenizer)
    words.add_tokens(marks, special_tokens=True)
    start, end, image, video = words.convert_tokens_to_ids(marks)
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 3, 3]}
    config = hf.Qwen2VLConfig(
        text_config=_TINY | {"vocab_size": 49216, "rope_parameters": rope},
        vision_config={"depth": 1, "embed_dim": 64, "hidden_size": 64, "num_heads": 4, "in_chans": 3},
        vision_start_token_id=start,
        vision_end_token_id=end,
        image_token_id=image,
        video_token_id=video,
    )
    torch.manual_seed(0)
    hf.Qwen2VLForConditionalGeneration(config).save_pretrained(folder)
    hf.Qwen2VLProcessor(
        hf.Qwen2VLImageProcessor(), words, hf.Qwen2VLVideoProcessor(), words.chat_template
    ).save_pretrained(folder)


def main() -> None:
    write_tokenizer(tokenizer := model_folder("tokenizer"))
    for build in (llama, mla, sliding_window, mamba, multimodal):
        build(model_folder(build.__name__), tokenizer)


if __name__ == "__main__":
    main()
