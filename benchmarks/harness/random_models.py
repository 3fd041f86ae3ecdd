"""Models of random weights, at the published shapes of some whose speed matters."""

import json
import shutil
from functools import partial
from pathlib import Path
from typing import Any

from .cache import cached
from .inputs import base_model

SHAPES: dict[str, dict[str, Any]] = {
    "qwen3-0.6b": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
    },
    "gemma-3-270m": {
        "model_type": "gemma3_text",
        "vocab_size": 262144,
        "hidden_size": 640,
        "intermediate_size": 2048,
        "num_hidden_layers": 18,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "sliding_window": 512,
    },
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "mtp_num_hidden_layers": 1,  # A draft head, which transformers does not build.
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
        },
    },
}
"""What differs from the defaults of each `model_type`. All three tie the head."""


def random_model(name: str, settings: dict[str, Any]) -> Path:
    """Return the folder of a model with these settings and SmolLM2's tokenizer, padded."""
    return cached(f"models/{name}", partial(_write, settings))


def smollm2_settings() -> dict[str, Any]:
    return json.loads((base_model().folder(weights=False) / "config.json").read_text())


def _write(settings: dict[str, Any], folder: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    smollm2 = smollm2_settings()
    shared = {key: smollm2[key] for key in ("bos_token_id", "eos_token_id", "tie_word_embeddings")}
    config = AutoConfig.for_model(**shared | {"max_position_embeddings": 8192} | settings)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    for tokenizer_file in base_model().folder(weights=False).glob("tokenizer*"):
        shutil.copyfile(tokenizer_file, folder / tokenizer_file.name)
    _pad_vocabulary(folder / "tokenizer.json", config.vocab_size)


def _pad_vocabulary(path: Path, vocab_size: int) -> None:
    """Give every row of the embedding a token. llama.cpp would drop the rows that have none."""
    tokenizer = json.loads(path.read_bytes())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {f"w{token_id}": token_id for token_id in range(len(vocabulary), vocab_size)}
    path.write_text(json.dumps(tokenizer))
