import re

import pytest
import torch

from lora_serve.adapters.peft.known_faults import known_peft_fault
from lora_serve.cli import main
from lora_serve.commands.check import check
from lora_serve.errors import AdapterError
from tests.adapters.zoo import DROP, WEIGHTS, old_layout


def by_label(text):
    return dict(re.split(r"\s{2,}", line, maxsplit=1) for line in text.splitlines())


def summary(model, folder):
    return by_label(check(str(model.folder), str(folder)))


@pytest.fixture
def compare(capsys):
    """Run `check --against-peft`, and return its exit status and its report."""

    def run(model, folder, *flags):
        arguments = [
            str(model.folder),
            str(folder),
            "--against-peft",
            "--kernel-backend",
            "portable",
        ]
        status = main(["check", *arguments, *flags])
        return status, by_label(capsys.readouterr().out)

    return run


def test_a_summary(llama):
    folder = llama.adapter("patterns")
    lines = summary(llama, folder)
    assert lines["kind"] == "LoRA"
    assert lines["ranks"] == "1, 4, 5, 9"
    assert lines["modules"] == "self_attn.o_proj (2), self_attn.q_proj (2), self_attn.v_proj (2)"
    assert (
        f"{2 * sum(t.numel() for t in llama.tensors(folder).values()):,} served" in lines["bytes"]
    )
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


def test_unknown_settings_can_be_excused(llama):
    command = ["check", str(llama.folder), str(llama.edited(trainer_step=7))]
    assert main(command) == 1
    assert main([*command, "--ignore-adapter-settings", "trainer_step"]) == 0


def untrained(model, variant="plain"):
    zeros = {key: 0 * tensor for key, tensor in model.tensors(variant).items() if "lora_B" in key}
    return model.edited(variant, tensors=zeros)


def test_an_adapter_that_changes_nothing_gets_a_warning(llama):
    assert "warning" not in summary(llama, llama.adapter("plain"))
    assert summary(llama, llama.edited(lora_alpha=0))["warning"].startswith(
        "lora_alpha is 0, so it gives the base"
    )
    assert re.match("every B .* gives the base", summary(llama, untrained(llama))["warning"])
    assert "its factors add nothing" in summary(llama, untrained(llama, "saved_head"))["warning"]
    assert "warning" not in summary(llama, llama.edited(alpha_pattern={"q_proj": 0}))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            {"rope_scaling": {"type": "linear", "factor": 4.0}},
            "rope_type 'linear' (base: 'default'), factor 4.0",
        ),
        ({"rope_theta": 1e6, "rope_scaling": None}, "rope_theta 1000000.0 (base: 10000.0)"),
        ({"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4}}, "rope_type 'yarn'"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 10000}}, None),
        ({"rope_scaling": "none"}, None),
    ],
)
def test_rope_settings_beside_the_adapter_get_a_warning(llama, config, expected):
    lines = summary(llama, llama.edited(files={"config.json": config}))
    assert expected in lines["warning"] if expected else "warning" not in lines


def test_against_peft(llama, compare):
    weights = (llama.adapter("larger_vocabulary") / WEIGHTS).read_bytes()
    folder = llama.edited("larger_vocabulary", files={WEIGHTS: DROP, "model.safetensors": weights})
    status, lines = compare(llama, folder)
    assert status == 0
    assert "within 0.001" in lines["PEFT"]
    assert float(lines["effect"].split()[-1]) > 0.1


def test_against_peft_measures_the_dtype_that_is_served(llama, compare):
    dtypes = "auto", "float32", "bfloat16"
    reports = {
        dtype: compare(llama, llama.adapter("plain"), "--dtype", dtype)[1] for dtype in dtypes
    }
    assert "as served" not in reports["float32"]
    assert "in float16" in reports["auto"]["as served"] or torch.cuda.is_available()
    assert 1e-3 < float(reports["bfloat16"]["as served"].split()[-1]) < 1


def test_against_peft_fails_on_a_difference(llama, compare):
    # With no targets PEFT adapts its default two projections, and drops the other tensors.
    status, lines = compare(llama, llama.edited(target_modules=None))
    assert status == 1
    assert "OVER" in lines["PEFT"]
    assert "note" not in lines


def test_against_peft_fails_when_peft_cannot_load_it(llama, compare):
    status, lines = compare(llama, llama.edited(rank_pattern=None))
    assert status == 1
    assert "nothing was compared" in lines["PEFT"]


@pytest.mark.slow
def test_against_peft_passes_where_peft_is_known_to_be_wrong(llama, zoo, compare):
    mixtral = zoo("mixtral")
    transposed = old_layout(mixtral.tensors("experts_fused"))
    cases = [
        (llama, llama.edited(rename=lambda key: f"_orig_mod.{key}"), "skips tensors"),
        (mixtral, mixtral.edited("experts_split", use_rslora=True), "rsLoRA"),
        (mixtral, mixtral.edited("experts_split", lora_dropout=0.05), "lora_dropout"),
        (
            mixtral,
            mixtral.edited("experts_fused", tensors=transposed, peft_version="0.18.1"),
            "transposed",
        ),
    ]
    for model, folder, fault in cases:
        status, lines = compare(model, folder)
        assert status == 0
        assert "within" not in lines["PEFT"]
        assert re.match(f"PEFT is known to be wrong here: .*{fault}", lines["note"])
    for variant in "experts_fused", "experts_split":
        assert known_peft_fault(mixtral.adapter(variant), mixtral.base.spec) is None
