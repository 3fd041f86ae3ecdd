"""Which Serve config may follow a running one. `test_real_nodes.py` has Serve do the rolling."""

import json
import os
import shutil
from dataclasses import replace

import pytest

from lora_serve.checkpoint.fingerprint import take_fingerprint
from lora_serve.cluster.rollout import RunningApp, prepare_takeover, require_same_weights
from lora_serve.cluster.setup import Setup
from lora_serve.config import ServerConfig
from lora_serve.errors import ConfigError, UnavailableError
from tests.asyncio_helpers import in_loop
from tests.tiny import make_adapter, make_model


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """Two models that differ in nothing but their weights."""
    return [make_model(tmp_path_factory.mktemp("twin"), seed=seed) for seed in range(2)]


@pytest.fixture
def folder(twins, tmp_path):
    return shutil.copytree(twins[0], tmp_path / "model")


@pytest.fixture
def setup_of(folder, tmp_path):
    defaults = {"model": str(folder), "state_dir": str(tmp_path / "state")}
    return lambda **args: Setup.of(ServerConfig.parse(defaults | args))


@pytest.fixture
def running(setup_of, folder):
    setup = setup_of()
    return RunningApp(setup, take_fingerprint(folder, setup.base.spec), has_replicas=True)


@in_loop
async def test_a_change_that_keeps_the_weights_rolls(setup_of, running, folder, tmp_path):
    adapter = make_adapter(tmp_path / "adapter", folder)
    new = setup_of(max_model_len=32, tensor_parallel_size=2, lora_modules={"a": str(adapter)})
    assert await prepare_takeover(new, running) == new


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"dtype": "bfloat16"}, r"cannot roll to .* \(dtype bfloat16"),
        ({"quantization": "int8"}, "cannot roll to .*quantization int8"),
        ({"state_dir": "/elsewhere"}, "cannot roll to /elsewhere"),
        ({"adapter_dir": "/no/such/folder"}, "is not a folder"),
        ({"lora_modules": {"a": "/no/such/folder"}}, "lora_modules: a: "),
    ],
)
@in_loop
async def test_a_change_that_cannot_work_is_refused(setup_of, running, change, reason):
    with pytest.raises(ConfigError, match=reason):
        await prepare_takeover(setup_of(**change), running)


@in_loop
async def test_other_weights_are_refused_in_another_folder_or_in_the_same(
    setup_of, running, twins, folder
):
    with pytest.raises(ConfigError, match="cannot roll"):
        await prepare_takeover(setup_of(model=str(twins[1])), running)
    shutil.copy(twins[1] / "model.safetensors", folder)
    with pytest.raises(ConfigError, match="other weights"):
        await prepare_takeover(setup_of(), running)


@in_loop
async def test_a_model_whose_config_was_edited_is_refused(setup_of, running, folder):
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"rms_norm_eps": 0.25}))
    with pytest.raises(ConfigError, match="has changed"):
        await prepare_takeover(setup_of(), running)


@in_loop
async def test_with_no_replica_only_the_state_directory_limits_a_change(
    setup_of, running, twins, tmp_path
):
    idle = running._replace(has_replicas=False)
    other = str(twins[1])
    for new in setup_of(quantization="int8"), setup_of(model=other, state_dir=str(tmp_path / "2")):
        assert await prepare_takeover(new, idle) == new
    with pytest.raises(ConfigError, match="belongs to a model with other weights"):
        await prepare_takeover(setup_of(model=other), idle)


@in_loop
async def test_a_branch_that_has_moved_stays_at_the_running_commit(
    setup_of, running, folder, monkeypatch
):
    def at(commit):
        setup = setup_of()
        return replace(setup, base=replace(setup.base, commit=commit))

    monkeypatch.setattr("lora_serve.checkpoint.locate._download", lambda *args: folder)
    new = await prepare_takeover(at("later"), running._replace(setup=at("earlier")))
    assert new.base.commit == "earlier"


@in_loop
async def test_a_temporary_state_directory_is_handed_on(setup_of, running, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    old, new = setup_of(state_dir=None), setup_of(state_dir=None)
    following = await prepare_takeover(new, running._replace(setup=old))
    assert following.state_dir == old.state_dir
    assert not os.path.exists(new.state_dir)


def test_a_replica_joins_only_with_the_weights_that_the_controller_began_with(
    setup_of, running, twins, folder
):
    shutil.copy(twins[0] / "model.safetensors", folder)
    require_same_weights(running.setup, running)
    with pytest.raises(UnavailableError, match="not taken over"):
        require_same_weights(setup_of(quantization="int8"), running)
    shutil.copy(twins[1] / "model.safetensors", folder)
    with pytest.raises(ConfigError, match="other weights"):
        require_same_weights(running.setup, running)
