import re

import pytest

from lora_serve.check import check
from lora_serve.errors import AdapterError
from tests.adapters.zoo import DROP, WEIGHTS


def summary(model, folder, against_peft=False):
    lines = check(str(model.folder), str(folder), against_peft).splitlines()
    return dict(re.split(r"\s{2,}", line, maxsplit=1) for line in lines)


def test_a_summary(llama):
    folder = llama.adapter("patterns")
    lines = summary(llama, folder)
    assert lines["kind"] == "LoRA"
    assert lines["ranks"] == "1, 4, 5, 9"
    assert lines["modules"] == "self_attn.o_proj (2), self_attn.q_proj (2), self_attn.v_proj (2)"
    assert f"{2 * sum(t.numel() for t in llama.tensors(folder).values()):,} served" in lines["bytes"]
    assert lines["digest"] == llama.add(folder).digest


@pytest.mark.parametrize(
    ("variant", "label", "expected"),
    [
        ("dora", "kind", "DoRA"),
        ("medusa_v1", "kind", "Medusa heads"),
        ("medusa_with_lora", "medusa", "2 heads, version 2"),
        ("larger_vocabulary", "vocabulary", "263 tokens (base: 259)"),
    ],
)
def test_other_kinds(llama, variant, label, expected):
    assert summary(llama, llama.adapter(variant))[label] == expected


def test_a_refusal(llama):
    with pytest.raises(AdapterError, match="pissa"):
        summary(llama, llama.edited(init_lora_weights="pissa"))


def test_against_peft(llama):
    weights = (llama.adapter("larger_vocabulary") / WEIGHTS).read_bytes()
    folder = llama.edited("larger_vocabulary", files={WEIGHTS: DROP, "model.safetensors": weights})
    lines = summary(llama, folder, against_peft=True)
    assert "within 0.001" in lines["PEFT"]
    assert float(lines["effect"].split()[-1]) > 0.1


def test_against_peft_where_peft_fails(llama):
    compiled = summary(llama, llama.edited(rename=lambda key: f"_orig_mod.{key}"), against_peft=True)
    assert "OVER" in compiled["PEFT"]
    assert "did not find all the tensors" in compiled["note"]
    assert (
        "nothing was compared" in summary(llama, llama.edited(rank_pattern=None), against_peft=True)["PEFT"]
    )
