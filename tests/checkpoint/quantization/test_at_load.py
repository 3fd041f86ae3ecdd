"""Which weights `--quantization` rounds, and that the model and the adapters see the same ones."""

import weakref

import pytest
import torch

from lora_kernels.quantized import QuantizedWeight
from lora_serve.checkpoint.locate import ModelLocation
from lora_serve.checkpoint.quantization.at_load import as_served
from lora_serve.checkpoint.spec import Role, Site
from lora_serve.checkpoint.weights import Checkpoint
from lora_serve.cluster.setup import Setup
from lora_serve.config import ServerConfig
from lora_serve.worker.startup import remapping
from tests.local import LocalLLM, greedy
from tests.tiny import make_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model whose rows end in the middle of NF4's blocks."""
    widths = {"hidden_size": 96, "head_dim": 16, "moe_intermediate_size": 160}
    return make_model(tmp_path_factory.mktemp("model"), "qwen3_moe", **widths)


def open_checkpoint(folder):
    return Checkpoint(folder, ModelLocation.find(str(folder)).spec)


@pytest.mark.parametrize(
    ("quantization", "decoder_bits", "head_bits"),
    [("int8", 8, 8), ("int4", 4, 8), ("nf4", 4, None)],
)
def test_what_is_rounded(folder, quantization, decoder_bits, head_bits):
    weights = as_served(open_checkpoint(folder), quantization)
    bits = {site.role: getattr(weights.stored(site), "bits", None) for site in weights.spec.sites}
    linears = [Role.Q, Role.K, Role.V, Role.O, Role.GATE, Role.UP, Role.DOWN]
    assert [bits.pop(role) for role in linears] == [decoder_bits] * 7
    assert bits.pop(Role.HEAD) == head_bits
    assert Role.ROUTER in bits
    assert not any(bits.values())


@pytest.mark.parametrize("quantization", ["int4", "nf4"])
@pytest.mark.parametrize("rows", [slice(None), slice(3, 9), slice(63, 131), slice(150, 999)])
def test_adapters_read_the_rows_that_the_model_has(folder, quantization, rows):
    weights = as_served(open_checkpoint(folder), quantization)
    site = next(site for site in weights.spec.sites if site.role is Role.UP and site.expert)
    stored = weights.stored(site)
    assert isinstance(stored, QuantizedWeight)
    assert torch.equal(weights.dense(site, rows), stored.dequantize()[rows])


def test_the_files_are_unmapped_as_the_load_goes_on(folder, monkeypatch):
    with LocalLLM(folder, quantization="int4") as llm:
        (expected,) = llm.generate([[5, 6, 7]], greedy())
    monkeypatch.setattr(remapping, "_WEIGHTS_PER_MAPPING", 200_000)
    with LocalLLM(folder, quantization="int4") as llm:
        assert llm.generate([[5, 6, 7]], greedy())[0].tokens == expected.tokens

    weights = remapping.RemappedWeights(lambda: open_checkpoint(folder))
    first_mapping = weakref.ref(weights.stored(Site(Role.HEAD)))
    assert first_mapping() is not None
    for site in weights.spec.sites:
        weights.stored(site)
    assert first_mapping() is None


def test_peers_must_agree_on_the_rounding(folder, tmp_path):
    settings = [{}, {"quantization": "int8"}, {"quantization": "nf4"}, {"dtype": "float32"}]
    configs = [ServerConfig(model=str(folder), state_dir=str(tmp_path), **s) for s in settings]
    assert len({Setup.of(config).model_id for config in configs}) == len(settings)
