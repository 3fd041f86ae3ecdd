import json
import re

import pytest
import torch

from lora_serve.adapters.canonical import Adapter
from lora_serve.adapters.peft.known_faults import known_peft_fault
from lora_serve.adapters.pitfalls import find_pitfalls
from lora_serve.checkpoint.locate import read_spec
from lora_serve.cli import main
from lora_serve.commands.check import check
from lora_serve.errors import AdapterError
from tests.adapters.zoo import DROP, WEIGHTS, as_tinker_saves_it, in_old_names, old_layout
from tests.tiny_configs import CONFIGS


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


def rope_warnings(tmp_path, base_config, own_config):
    (tmp_path / "config.json").write_text(json.dumps(base_config))
    return list(find_pitfalls(Adapter({}, 0), own_config, read_spec(tmp_path)))


OLD_ROPES = {
    "gemma3_text": {
        "rope_theta": 5e5,
        "rope_local_base_freq": 2e4,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "qwen2_vl": {
        "rope_theta": 5e5,
        "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
    },
    "phi3": {
        "original_max_position_embeddings": 1024,
        "rope_scaling": {"type": "su", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48},
    },
}


def test_the_bases_own_config_beside_the_adapter_gets_no_warning(tmp_path):
    old_configs = [{"model_type": family} | rope for family, rope in OLD_ROPES.items()]
    families = "llama3", "granite", "phi3_longrope", "gemma3", "gemma4_moe", "qwen3_5", "qwen3_vl"
    for config in *map(CONFIGS.get, families), *old_configs:
        assert not rope_warnings(tmp_path, config, config), config["model_type"]


def test_one_changed_rope_of_a_wrappers_two_gets_a_warning(tmp_path):
    changed = json.loads(json.dumps(CONFIGS["gemma3"]).replace('"factor": 2.0', '"factor": 4.0'))
    (warning,) = rope_warnings(tmp_path, CONFIGS["gemma3"], changed)
    assert "has factor 4.0 (base: 2.0);" in warning


def test_against_peft(llama, compare):
    weights = (llama.adapter("larger_vocabulary") / WEIGHTS).read_bytes()
    folder = llama.edited("larger_vocabulary", files={WEIGHTS: DROP, "model.safetensors": weights})
    status, lines = compare(llama, folder)
    assert status == 0
    assert "within 0.001" in lines["PEFT"]
    assert float(lines["effect"].split()[-1]) > 0.1


def test_a_skipped_tower_is_reported(zoo, llama):
    wrapper = zoo("mistral3")
    num_tensors = sum("language_model" not in key for key in wrapper.tensors())
    skipped = summary(wrapper, wrapper.adapter("plain"))["skipped"]
    assert skipped.startswith(f"{num_tensors} tensors of the vision or audio tower")
    assert "skipped" not in summary(llama, llama.adapter("plain"))


@pytest.mark.parametrize(
    ("family", "variant"),
    [
        ("mistral3", "embedding_and_head"),
        *(
            pytest.param(family, variant, marks=pytest.mark.exhaustive)
            for family in ("gemma3", "gemma4", "qwen3_5_moe", "qwen2_5_vl")
            for variant in ("plain", "patterns", "trainable_tokens", "larger_vocabulary")
        ),
        *(
            pytest.param("gemma3", variant, marks=pytest.mark.exhaustive)
            for variant in ("tied_lora", "saved_tied", "trainable_tokens_under_head_lora")
        ),
    ],
)
def test_against_peft_gives_the_model_the_names_of_the_trainers(zoo, compare, family, variant):
    wrapper, text = zoo(family), zoo(family, text_only=True)
    of_wrapper = wrapper.adapter(variant)
    cases = [(wrapper, of_wrapper), (text, of_wrapper), (wrapper, text.adapter(variant))]
    if family in ("gemma3", "mistral3"):
        cases.append((wrapper, in_old_names(wrapper, of_wrapper)))
    for model, folder in cases:
        status, lines = compare(model, folder, "--dtype", "float32")
        assert "within 0.001" in lines["PEFT"]
        assert float(lines["effect"].split()[-1]) > 0.1
        assert status == 0


def test_against_peft_passes_tinkers_form_with_a_note(zoo, compare):
    qwen = zoo("qwen3_5_text")
    status, lines = compare(qwen, as_tinker_saves_it(qwen)[0])
    assert status == 0
    assert "Tinker" in lines["note"]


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
