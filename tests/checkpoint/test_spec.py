"""What a spec promises the model, and that a new family needs only its layers and a key map."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from lora_serve.adapters.reader import read_adapter
from lora_serve.checkpoint.families.assemble import assemble
from lora_serve.checkpoint.families.llama import LLAMA_KEYS, MIXTRAL_KEYS
from lora_serve.checkpoint.key_map import ExpertStack
from lora_serve.checkpoint.layer_spec import DeltaNetSpec
from lora_serve.checkpoint.locate import read_spec
from lora_serve.checkpoint.spec import Role, Sharding, Site
from lora_serve.checkpoint.weights import Checkpoint
from lora_serve.errors import ConfigError
from tests import tiny

QKV = (Role.Q, Role.K, Role.V)
GATE_UP = (Role.GATE, Role.UP)


def rekeyed(spec, key_map):
    """The same model, as a family with other names would describe it."""
    config = SimpleNamespace(
        model_type="other",
        vocab_size=spec.vocab_size,
        hidden_size=spec.hidden_size,
        max_position_embeddings=spec.max_position_embeddings,
        tie_word_embeddings=spec.tie_word_embeddings,
        dtype=spec.dtype,
    )
    return assemble(config, spec.layers, key_map, spec.norm_type, spec.norm_eps)


@pytest.fixture
def fused(saved, tmp_path):
    """A Llama, and its copy under other names, with q, k and v of unequal widths in one module."""
    llama = Checkpoint(saved("llama"), read_spec(saved("llama")))
    names = {**LLAMA_KEYS.names, **dict.fromkeys(QKV, "qkv"), **dict.fromkeys(GATE_UP, "gate_up")}
    spec = rekeyed(llama.spec, replace(LLAMA_KEYS, trunk="backbone", layers="blocks", names=names))
    tensors = {
        f"{path}.weight": torch.cat([llama.stored(site) for site in module.sites])
        for path, module in spec.modules.items()
    }
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    return llama, Checkpoint(tmp_path, spec)


def test_a_fused_weight_is_cut_at_its_sites_own_widths(fused):
    llama, other = fused
    q_width, k_width, v_width = other.spec.modules["backbone.blocks.1.qkv"].widths
    assert q_width > k_width == v_width
    assert other.spec.sites == llama.spec.sites
    for site in llama.spec.sites:
        assert torch.equal(other.stored(site), llama.stored(site))
        assert torch.equal(other.dense(site, slice(2, 5)), llama.stored(site)[2:5])


def test_dora_on_a_fused_module_of_unequal_widths_follows_the_formula(fused, tmp_path):
    llama, other = fused
    sites = [Site(role, 1) for role in QKV]
    weight = torch.cat([llama.stored(site) for site in sites]).float()
    generator = torch.Generator().manual_seed(0)
    a = torch.randn(2, weight.shape[1], generator=generator)
    b = torch.randn(len(weight), 2, generator=generator)
    magnitude = torch.rand(len(weight), generator=generator) + 1
    folder = tmp_path / "adapter"
    folder.mkdir()
    (folder / "adapter_config.json").write_text('{"r": 2, "lora_alpha": 6, "use_dora": true}')
    saved = {"lora_A.weight": a, "lora_B.weight": b, "lora_magnitude_vector": magnitude}
    tensors = {f"backbone.blocks.1.qkv.{name}": tensor for name, tensor in saved.items()}
    save_file(tensors, folder / "adapter_model.safetensors")

    updates = read_adapter(folder, other, tmp_path).adapter.updates
    widths = [len(llama.stored(site)) for site in sites]
    gain = magnitude / (weight + 3 * b @ a).norm(dim=1)
    for site, site_b, site_gain in zip(sites, b.split(widths), gain.split(widths), strict=True):
        assert torch.equal(updates[site].factors.b, site_b)
        torch.testing.assert_close(updates[site].gain, site_gain)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_sites_have_their_weights_shapes_and_the_order_that_the_kernels_need(saved, family):
    checkpoint = Checkpoint(saved(family), read_spec(saved(family)))
    spec = checkpoint.spec
    for site, site_spec in spec.sites.items():
        weight = checkpoint.stored(site)
        assert site.role.is_norm == (weight.dim() == 1)
        shape = (site_spec.out_features, site_spec.in_features)
        assert weight.shape == (shape[::-1] if site.role.is_lookup else shape)[: weight.dim()]

    order = list(spec.sites)
    for index, layer in enumerate(spec.layers):
        experts = range(layer.mlp.moe.num_experts) if layer.mlp.moe else [None]
        roles = (*GATE_UP, Role.DOWN) if layer.mlp.is_gated else (Role.UP, Role.DOWN)
        mlp = [Site(role, index, expert) for expert in experts for role in roles]
        if isinstance(layer.mixer, DeltaNetSpec):
            inputs = (Role.DELTA_Q, Role.DELTA_K, Role.DELTA_V)
        else:
            inputs = QKV if layer.mixer.kv_source_layer is None else (Role.Q,)
        for run in ([Site(role, index) for role in inputs], mlp):
            start = order.index(run[0])
            assert order[start : start + len(run)] == run

    row_parallel = {site.role for site in order if spec.sites[site].sharding.is_row_parallel}
    assert row_parallel - {Role.DELTA_O} == {Role.O, Role.DOWN}
    assert spec.sites[Site(Role.K, 1)].sharding is Sharding.COLUMN_BY_KV_HEADS


@pytest.mark.parametrize(
    ("path", "stack"),
    [
        ("model.layers.12.mlp.experts.gate_up_proj", ExpertStack(12, GATE_UP)),
        ("model.layers.0.mlp.experts.down_proj", ExpertStack(0, (Role.DOWN,))),
        ("model.layers.01.mlp.experts.down_proj", None),
        ("model.layers.1.mlp.experts.0.down_proj", None),
        ("model.layers.1.mlp.down_proj", None),
        ("layers.1.mlp.experts.down_proj", None),
    ],
)
def test_only_the_exact_path_names_a_stack(path, stack):
    assert MIXTRAL_KEYS.stack_at(path) == stack
    assert LLAMA_KEYS.stack_at(path) is None


def test_a_stack_of_the_wrong_shape_is_refused_under_its_own_name(saved, tmp_path):
    tiny.reference_model(saved("mixtral")).save_pretrained(tmp_path, save_original_format=False)
    tensors = load_file(tmp_path / "model.safetensors")
    key = "model.layers.0.mlp.experts.gate_up_proj"
    save_file(tensors | {key: tensors[key][:-1]}, tmp_path / "model.safetensors")
    with pytest.raises(ConfigError, match=f"{key} has shape"):
        Checkpoint(tmp_path, read_spec(tmp_path))
