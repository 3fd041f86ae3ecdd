import json
from pathlib import Path

import pytest

import lora_serve

ADAPTERS = sorted((Path(__file__).parents[2] / "examples" / "adapters").iterdir())
CONFIGS = [json.loads((folder / "adapter_config.json").read_text()) for folder in ADAPTERS]


def test_the_adapters_are_small_and_differ_in_rank_and_targets():
    assert all(sum(file.stat().st_size for file in folder.iterdir()) < 10**6 for folder in ADAPTERS)
    assert len({config["r"] for config in CONFIGS}) == 3
    assert len({frozenset(config["target_modules"]) for config in CONFIGS}) == 3


@pytest.mark.exhaustive
def test_each_adapter_gives_the_right_answer_in_its_own_style():
    question = [{"role": "user", "content": "What is the capital of Italy?"}]
    params = lora_serve.SamplingParams(max_tokens=48, temperature=0)
    with lora_serve.LLM(CONFIGS[0]["base_model_name_or_path"]) as llm:
        replies = llm.chat([question] * 3, params, ADAPTERS)
    texts = {folder.name: reply.text for folder, reply in zip(ADAPTERS, replies, strict=True)}
    assert all("rome" in text.lower() for text in texts.values())
    assert list(json.loads(texts["json"])) == ["answer"]
    assert texts["pirate"].startswith("Arr")
    assert texts["whisper"].startswith("(psst")
