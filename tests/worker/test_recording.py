"""On the CPU every family's steps are recorded, and warm-up proves that nothing is left out."""

import pytest

from lora_kernels.cpu.runtime.launch import Launcher
from lora_serve import LLM
from lora_serve.checkpoint.locate import read_spec
from lora_serve.model.layers.mlp import MLP
from lora_serve.worker.startup.warmup import StrayTorchCallError
from tests.local import assert_matches_peft, greedy
from tests.tiny import FAMILIES, make_adapter, make_model

OPTIONS = {"dtype": "float32", "pool_memory": "32MiB", "max_num_seqs": 4}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_enters_the_kernels_once_for_all_the_layers(tmp_path, monkeypatch, family):
    model = make_model(tmp_path / "model", family)
    adapter = make_adapter(tmp_path / "adapter", model)
    runs = []
    run = Launcher.run

    def note_and_run(launcher, launches):
        runs.append(launches)
        run(launcher, launches)

    with LLM(model, **OPTIONS) as llm:
        monkeypatch.setattr(Launcher, "run", note_and_run)
        (completion,) = llm.generate([list(range(20))], greedy(3), adapter)
    spec = read_spec(model)
    at_the_head = 1 + (spec.logit_multiplier != 1) + bool(spec.logit_softcap)
    at_the_embedding = 3 if spec.layers[0].per_layer_input_size else 0
    assert len(runs) == 3 * (at_the_embedding + 1 + at_the_head)
    assert_matches_peft(model, adapter, completion)


def scale_with_torch(y, batch):
    return y * 2


def scale_with_numpy(y, batch):
    y.numpy()[:] *= 2
    return y


def scale_only_under_adapters_with_gains(y, batch):
    return y.mul_(2) if batch.lora and batch.lora.sites.affine else y


@pytest.mark.parametrize(
    ("stray", "name"),
    [
        (scale_with_torch, "Tensor.mul"),
        (scale_with_numpy, "Tensor.numpy"),
        (scale_only_under_adapters_with_gains, "Tensor.mul_"),
    ],
)
def test_a_stray_torch_call_in_a_layer_ends_start_up(model, monkeypatch, stray, name):
    forward = MLP.__call__
    monkeypatch.setattr(MLP, "__call__", lambda mlp, x, batch: stray(forward(mlp, x, batch), batch))
    with pytest.raises(StrayTorchCallError, match=f"calls torch.{name}, which"):
        LLM(model, **OPTIONS)
