"""Each reader against the values that the format's own library gives."""

import json

import pytest
import torch
from safetensors.torch import load_file

from lora_kernels.quantized import QuantizedWeight
from lora_serve.adapters.training_base import find_training_scheme
from lora_serve.checkpoint.fingerprint import take_fingerprint
from lora_serve.checkpoint.locate import read_spec
from lora_serve.checkpoint.spec import Role, Site
from lora_serve.checkpoint.weights import Checkpoint
from lora_serve.errors import ConfigError
from tests import quantized, tiny
from tests.quantized import FIXTURES, SCHEMES, WEIGHTS, save_like

Q = "model.layers.0.self_attn.q_proj"


def opened(folder):
    return Checkpoint(folder, read_spec(folder))


def quantized_sites(checkpoint):
    sites = checkpoint.spec.sites
    return [site for site in sites if isinstance(checkpoint.stored(site), QuantizedWeight)]


def assert_same_weights(folder, twin):
    ours, theirs = opened(folder), opened(twin)
    assert quantized_sites(ours)
    for site in ours.spec.sites:
        expected = theirs.dense(site).float()
        # Only the order of two multiplications may differ.
        torch.testing.assert_close(ours.dense(site).float(), expected, rtol=3e-7, atol=0)
        if len(expected) > 11:  # a run of rows that starts and ends inside a word and a block
            assert torch.equal(ours.dense(site, slice(3, 11)), ours.dense(site)[3:11])


def edited(pair, folder, tensors=(), **settings):
    """Copy a checkpoint with changes to its tensors and `quantization_config`. None removes one."""
    saved = load_file(pair.folder / WEIGHTS)
    saved |= tensors(saved) if callable(tensors) else dict(tensors)
    config = json.loads((pair.folder / "config.json").read_text())["quantization_config"]
    saved = {key: tensor for key, tensor in saved.items() if tensor is not None}
    return save_like(pair.folder, folder / "edited", saved, quantization_config=config | settings)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_value_is_the_librarys(pair, scheme):
    """Qwen3.5 has fused and interleaved modules, experts, and linears with few outputs."""
    assert_same_weights(*pair(scheme, "qwen3_5_moe_text", skip="nothing"))


@pytest.mark.parametrize("name", FIXTURES)
def test_what_gptqmodel_wrote(pair, name):
    assert_same_weights(*pair(name))


def test_each_module_has_its_own_bits_and_groups(pair):
    checkpoint = opened(pair("gptq").folder)
    gate, up, key = (checkpoint.stored(Site(role, 0)) for role in (Role.GATE, Role.UP, Role.K))
    assert (gate.bits, gate.group_size, up.bits, up.group_size) == (4, 16, 8, 32)
    assert isinstance(key, torch.Tensor)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        # As unsloth publishes them, with some modules left in 16 bits.
        ("gemma3", {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}),
        ("gpt2", {"load_in_4bit": True, "bnb_4bit_use_double_quant": True}),
        ("gpt2", {"load_in_8bit": True}),
    ],
)
def test_what_transformers_saves_with_bitsandbytes(aligned, tmp_path, family, settings):
    from transformers import BitsAndBytesConfig

    source = aligned(family)
    config = BitsAndBytesConfig(llm_int8_skip_modules=["lm_head", "k_proj", "c_fc"], **settings)
    auto_class = tiny._auto_class(tiny.CONFIGS[family])
    model = auto_class.from_pretrained(source, quantization_config=config, dtype=torch.float32)
    model.save_pretrained(tmp_path)
    ours = opened(tmp_path)
    assert {Role.Q, Role.DOWN} < {site.role for site in quantized_sites(ours)}
    assert Site(Role.UP if family == "gpt2" else Role.K, 0) not in quantized_sites(ours)

    decoder = model.dequantize(torch.float32).base_model
    decoder = getattr(decoder, "language_model", decoder)
    for site in quantized_sites(ours):
        path = ours.spec.key_map.path(site)
        sites = ours.spec.modules[path].sites
        expected = decoder.get_submodule(path.partition(".")[2]).weight
        torch.testing.assert_close(torch.cat([ours.dense(each) for each in sites]), expected)


def test_what_compressed_tensors_saves_and_transformers_loads(aligned, tmp_path):
    model = tiny.reference_model(aligned("llama"))
    compressor = quantized.compress(model, "W4A16_ASYM", group_size=32)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    ours = opened(tmp_path)
    theirs = tiny.reference_model(tmp_path)
    tiny.logprobs_of(theirs, [1])  # which decompresses it
    assert len(quantized_sites(ours)) == 14
    for site in quantized_sites(ours):
        expected = theirs.get_submodule(ours.spec.key_map.path(site)).weight
        assert torch.equal(ours.dense(site), expected)


def test_fp8_experts_in_stacks(pair, tmp_path):
    """transformers 5 holds a layer's experts in two parameters, each with a stack of scales."""
    apart = pair("block_fp8", "qwen3_moe")

    def stack(saved):
        changes = {key: None for key in saved if ".experts." in key}
        stacks = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
        for experts in ("model.layers.0.mlp.experts", "model.layers.1.mlp.experts"):
            for name, parts in stacks.items():
                for suffix in ("", "_scale_inv"):
                    keys = [[f"{experts}.{e}.{p}.weight{suffix}" for p in parts] for e in range(5)]
                    joined = [torch.cat([saved[key] for key in own]) for own in keys]
                    changes[f"{experts}.{name}{suffix}"] = torch.stack(joined)
        return changes

    assert_same_weights(edited(apart, tmp_path, stack), apart.twin)


@pytest.mark.parametrize(
    ("scheme", "tensors", "settings"),
    [
        ("gptq", {f"{Q}.bias": torch.zeros(32), f"{Q}.g_idx": None}, {}),
        ("gptq", {}, {"desc_act": True, "static_groups": True}),
        ("nf4", {}, {"quant_method": None}),
        ("nf4", {}, {"llm_int8_skip_modules": ["q_proj"]}),
        ("w4a16", {f"{Q}.weight_zero_point": torch.zeros(192, 6, dtype=torch.int8)}, {}),
        ("block_fp8", {f"{Q}.activation_scale": torch.ones(())}, {}),
    ],
)
def test_what_older_writers_add_or_leave_out(pair, tmp_path, scheme, tensors, settings):
    assert_same_weights(edited(pair(scheme), tmp_path, tensors, **settings), pair(scheme).twin)


def test_a_quantised_head_is_not_the_embedding_that_the_config_ties_it_to(pair, tmp_path):
    folder, twin = pair("nf4", skip="nothing")
    tied = opened(save_like(folder, tmp_path / "tied", tie_word_embeddings=True))
    assert not tied.spec.is_head_tied
    assert torch.equal(tied.dense(Site(Role.HEAD)), opened(twin).dense(Site(Role.HEAD)))


@pytest.mark.parametrize(
    ("scheme", "name"),
    [
        ("nf4_double", "weight"),
        ("nf4_double", "weight.nested_absmax"),
        ("nf4_double", "weight.quant_map"),
        ("w4a16_asym", "weight_zero_point"),
        ("gptq", "scales"),
    ],
)
def test_the_fingerprint_covers_every_tensor(pair, tmp_path, scheme, name):
    def fingerprint(folder):
        return take_fingerprint(folder, read_spec(folder)).weights

    key = f"{Q}.{name}"
    changed = edited(pair(scheme), tmp_path, lambda saved: {key: saved[key] + 1})
    same = save_like(pair(scheme).folder, tmp_path / "same")
    assert fingerprint(same) == fingerprint(pair(scheme).folder) != fingerprint(changed)


def test_what_the_first_llm_compressor_wrote(pair, tmp_path):
    folder = pair("w8a8").folder
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    settings["sparsity_config"] = {"format": "dense", "global_sparsity": 1.2}
    old = save_like(folder, tmp_path / "old", quantization_config=None, compression_config=settings)
    assert read_spec(old) == read_spec(folder)


def group(layout="pack-quantized", **weights):
    return {"config_groups": {"group_0": {"format": layout, "weights": {"num_bits": 4} | weights}}}


@pytest.mark.parametrize(
    ("scheme", "settings"),
    [
        ("nf4", {"quant_method": "BitsAndBytes", "bnb_4bit_quant_type": "NF4"}),
        ("block_fp8", {"quant_method": "FP8", "fmt": "E4M3", "activation_scheme": None}),
        ("gptq", {"dynamic": {".*up_proj": {"bits": None, "group_size": 32}}, "desc_act": None}),
        ("awq", {"quant_method": "AWQ", "version": "GEMM", "bits": None, "pack_dtype": None}),
        ("w4a16", group("PACK-QUANTIZED", type=None, strategy="GROUP", group_size=16)),
    ],
)
def test_upper_case_and_nulls_and_crlf_in_a_config(pair, tmp_path, scheme, settings):
    path = edited(pair(scheme), tmp_path, **settings) / "config.json"
    text = json.dumps(json.loads(path.read_text()), indent=2)
    path.write_text(text, newline="\r\n")
    assert read_spec(path.parent) == read_spec(pair(scheme).folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json"])
def test_a_byte_order_mark_is_named_as_the_cause(pair, tmp_path, name, encoding):
    path = edited(pair("awq"), tmp_path) / name
    path.write_text(path.read_text(), encoding=encoding)
    with pytest.raises(ConfigError, match=f"/{name} starts with a byte order mark"):
        read_spec(path.parent)


def test_a_config_beside_an_adapter_cannot_make_its_record_large():
    """The registry keeps the scheme under each of the adapter's names, outside any quota."""
    groups = {
        f"group_{bits}": {"weights": {"num_bits": 8}, "input_activations": {"num_bits": bits}}
        for bits in range(1, 1000)
    }
    settings = {"quant_method": "compressed-tensors", "format": "int-quantized"}
    config = {"quantization_config": settings | {"config_groups": groups}}
    assert find_training_scheme({"base_model_name_or_path": "org/model.w8a8"}, config) == "w8a8"


@pytest.mark.parametrize(
    ("scheme", "settings", "reason"),
    [
        ("awq", {"quant_method": "mxfp4"}, "quant_method 'mxfp4'"),
        ("awq", {"quant_method": None}, "no quant_method"),
        ("awq", {"version": "GEMV"}, "AWQ of version 'gemv'"),
        ("awq", {"backend": "llm-awq"}, "llm-awq"),
        ("awq", {"bits": 8}, "AWQ of bits 8"),
        ("gptq", {"bits": 3}, "GPTQ of bits 3"),
        ("gptq", {"dynamic": {".*": {"bits": 2}}}, "GPTQ of bits 2"),
        ("gptq", {"desc_act": True}, "act-order"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        ("gptq", {"rotation": "hadamard"}, "rotation"),
        ("nf4", {"bnb_4bit_quant_type": "int4"}, "'int4'"),
        ("block_fp8", {"fmt": "e5m2"}, "'e5m2'"),
        ("w4a16", group("nvfp4-pack-quantized"), "'nvfp4-pack-quantized'"),
        ("w4a16", group("dense"), "'dense'"),
        ("w4a16", group(num_bits=3), "'int3'"),
        ("w4a16", group(actorder="group"), "act-order"),
        ("w4a16", {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
        ("w4a16", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
    ],
)
def test_the_config_alone_refuses_it_and_says_what_works(pair, tmp_path, scheme, settings, reason):
    folder = edited(pair(scheme), tmp_path, **settings)
    (folder / WEIGHTS).unlink()
    with pytest.raises(ConfigError, match=f"{reason}.* not supported; .*--quantization"):
        read_spec(folder)


@pytest.mark.parametrize(
    ("scheme", "tensors", "settings", "reason"),
    [
        ("gptq", lambda saved: {f"{Q}.g_idx": saved[f"{Q}.g_idx"].flip(0)}, {}, "act-order"),
        ("gptq", {f"{Q}.bias": torch.ones(32)}, {}, f"holds {Q}.bias"),
        ("gptq_v2", {}, {"checkpoint_format": None, "format": None}, '_format": "gptq_v2"'),
        (
            "gptq_v2",
            lambda saved: {key: saved[key] - 0x11111111 for key in saved if "qzeros" in key},
            {},
            '_format": "gptq"',
        ),
        ("gptq", {f"{Q}.qzeros": None}, {}, f"lacks {Q}.qzeros"),
        ("gptq", {}, {"group_size": "wide"}, "quantization_config.group_size"),
        ("gptq", {}, {"group_size": 8, "dynamic": None}, "into . groups, but .* groups of 8"),
        ("gptq", {}, {"quant_method": "awq", "dynamic": None, "format": None}, "qweight has shape"),
        ("nf4", {f"{Q}.weight.absmax": torch.ones(3)}, {}, r"absmax has shape \[3\]"),
        ("nf4", {f"{Q}.weight.nested_absmax": torch.ones(1)}, {}, f"holds {Q}.weight.nested"),
        (
            "nf4",
            {f"{Q}.weight.quant_state.bitsandbytes__nf4": torch.zeros(4, dtype=torch.uint8)},
            {},
            "is damaged",
        ),
        ("bnb_int8", {f"{Q}.weight_format": torch.tensor(2, dtype=torch.uint8)}, {}, "tile order"),
        ("bnb_int8", {f"{Q}.SCB": None}, {}, "torch.int8, so it is quantised in a way"),
        ("w4a16", {f"{Q}.weight_g_idx": torch.zeros(64)}, {}, "act-order"),
        ("w4a16", {f"{Q}.weight_shape": torch.tensor([96, 60])}, {}, r"is \[96, 60\]"),
        ("w8a8", {"model.embed_tokens.weight_scale": torch.ones(1)}, {}, "embed_tokens in compr"),
        (
            "block_fp8",
            lambda saved: {f"{Q}.weight": saved[f"{Q}.weight"].view(torch.float8_e5m2)},
            {},
            "is torch.float8_e5m2",
        ),
    ],
)
def test_a_tensor_refuses_it_by_name(pair, tmp_path, scheme, tensors, settings, reason):
    with pytest.raises(ConfigError, match=reason):
        opened(edited(pair(scheme), tmp_path, tensors, **settings))


@pytest.mark.parametrize("scheme", ["gptq", "w4a16", "nf4"])
def test_quantised_tensors_that_the_config_does_not_declare(pair, tmp_path, scheme):
    folder = save_like(pair(scheme).folder, tmp_path / "bare", quantization_config=None)
    with pytest.raises(ConfigError, match=r"no quantization_config in config\.json"):
        opened(folder)


@pytest.mark.parametrize(
    ("scheme", "name", "settings"),
    [
        ("gptq_v2", "quantize_config.json", {"group_size": 32, "checkpoint_format": "gptq_v2"}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 16, "version": "GEMM"}),
    ],
)
def test_settings_in_the_quantisers_own_file_work_once_they_are_copied(
    pair, tmp_path, scheme, name, settings
):
    folder = save_like(pair(scheme).folder, tmp_path / "old", quantization_config=None)
    (folder / name).write_text(json.dumps(settings))
    with pytest.raises(ConfigError, match=f"{name} is not read; copy its settings"):
        opened(folder)
    declared = settings | {"quant_method": scheme.removesuffix("_v2")}
    copied = save_like(folder, tmp_path / "copied", quantization_config=declared)
    assert_same_weights(copied, pair(scheme).twin)
