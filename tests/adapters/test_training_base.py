import re

import pytest
import torch

from lora_serve.adapters.training_base import ServedBase, describe_mismatch, find_training_scheme
from lora_serve.commands.check import check

QLORA = "unsloth/llama-3-8b-Instruct-bnb-4bit"
PLAIN = ServedBase("meta-llama/Meta-Llama-3-8B-Instruct", None, None)


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        (QLORA, "nf4"),
        ("unsloth/gemma-3-4b-it-unsloth-bnb-4bit", "unsloth-nf4"),
        ("/root/.cache/hub/models--unsloth--phi-4-bnb-4bit/snapshots/85ca2925/", "nf4"),
        ("C:\\models\\Mistral_7B_AWQ", "awq"),
        ("Qwen/Qwen2.5-7B-Instruct-GPTQ-Int8", "gptq-int8"),
        ("TheBloke/Llama-2-7B-GPTQ", "gptq"),
        ("RedHatAI/Qwen3-8B-quantized.w4a16", "w4a16"),
        ("Qwen/Qwen3-8B-FP8", "fp8"),
        ("unsloth/llama-3-8b", None),
        ("/data/awq/llama", None),
        ("org/sawqueen", None),
        (None, None),
    ],
)
def test_the_scheme_in_a_name(name, scheme):
    assert find_training_scheme({"base_model_name_or_path": name}, {}) == scheme


def test_a_config_beside_the_adapter_outranks_the_name():
    lora_config = {"base_model_name_or_path": QLORA}
    loaded = {"quantization_config": {"load_in_8bit": True}}
    assert find_training_scheme(lora_config, loaded) == "bnb-int8"
    assert find_training_scheme(lora_config, {"quantization_config": [1]}) == "nf4"


@pytest.mark.parametrize(
    ("trained", "served", "expected"),
    [
        ("nf4", PLAIN, "is not quantised.*with --quantization nf4"),
        ("nf4", PLAIN._replace(flag="int4"), "is int4.*with --quantization nf4"),
        ("nf4", PLAIN._replace(checkpoint_scheme="awq"), "is awq"),
        ("awq", PLAIN._replace(flag="nf4"), "without --quantization"),
        ("unsloth-nf4", PLAIN._replace(flag="nf4"), "modules that it spares"),
        ("nf4", PLAIN._replace(flag="nf4"), None),
        ("unsloth-nf4", PLAIN._replace(checkpoint_scheme="nf4"), None),
        ("awq", ServedBase("org/Qwen3-AWQ@main", "w4a16", None), None),
        (None, PLAIN._replace(flag="int4"), None),
    ],
)
def test_what_is_said(trained, served, expected):
    said = describe_mismatch(trained, served)
    assert re.search(expected, said) if expected else said is None


def test_check_warns_and_the_digest_stays(llama):
    folder = llama.edited(base_model_name_or_path=QLORA)
    report = check(str(llama.folder), str(folder))
    assert "--quantization nf4" in report
    assert llama.add(llama.adapter("plain")).digest in report
    assert "warning" not in check(str(llama.folder), str(folder), quantization="nf4")


def test_qa_lora_is_refused_only_where_it_pooled_the_inputs(llama):
    settings = {"use_qalora": True, "qalora_group_size": 2}
    llama.assert_matches_peft(llama.edited(**settings))
    pooled = {
        key: torch.ones(4, a.shape[1] // 2) for key, a in llama.tensors().items() if "_A" in key
    }
    llama.assert_refuses(llama.edited(tensors=pooled, **settings), "use_qalora is not supported")
