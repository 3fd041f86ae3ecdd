"""What the first release, commit bcc1f05, stored and offered. Nothing in `data/` may be edited.

`data/state` is the state directory that its server left, after loading each folder of
`data/adapters` on the random model in `data/model`. `results.json` has the digests and answers that
it gave, and `surface.json` its public names.
"""

import json
import shutil
from pathlib import Path

import pytest

from lora_serve.adapters.storage.store import AdapterStore
from lora_serve.checkpoint.locate import ModelLocation
from lora_serve.checkpoint.weights import Checkpoint
from lora_serve.errors import ConfigError, UnknownModelError
from lora_serve.text.tokenizer import Tokenizer
from tests.api.scripted import ScriptedService
from tests.api.serving import serving as serving_api
from tests.asyncio_helpers import in_loop
from tests.cluster.server import serving
from tests.local import LocalLLM, greedy
from tests.registry.local_registry import rescan, start_registry
from tests.release.surface import describe_surface
from tests.text.vocabularies import save_byte_level
from tests.tiny import make_model

DATA = Path(__file__).with_name("data")
RESULTS = json.loads((DATA / "results.json").read_text())
RECORDS = json.loads((DATA / "state/registry.json").read_text())["records"]
SETTINGS = {
    "adapter_dir": str(DATA / "adapters"),
    "lora_modules": {"from-flag": str(DATA / "adapters/dora")},
}


@pytest.fixture
def base():
    return ModelLocation.find(str(DATA / "model"))


@pytest.fixture
def state_dir(tmp_path):
    return shutil.copytree(DATA / "state", tmp_path / "state")


def assert_same_answer(found, name):
    """To rounding, since the bits depend on the CPU."""
    tokens, logprobs = zip(*RESULTS["answers"][name], strict=True)
    assert [token for token, _ in found] == list(tokens), name
    assert [logprob for _, logprob in found] == pytest.approx(logprobs, abs=1e-4), name


def test_every_public_name_is_still_there(tmp_path):
    tokenizer = Tokenizer(save_byte_level(tmp_path))
    with serving_api(ScriptedService(tokenizer), tokenizer) as server:
        server.complete()
        surface = describe_surface(server.http)
    released = json.loads((DATA / "surface.json").read_text())
    assert {kind: set(names) - set(surface[kind]) for kind, names in released.items()} == {
        kind: set() for kind in released
    }


def test_the_same_files_give_the_same_digests(base, tmp_path):
    store = AdapterStore(str(tmp_path))
    weights = Checkpoint(DATA / "model", base.spec)
    folders = (DATA / "adapters").iterdir()
    digests = {folder.name: store.add(folder, weights, DATA / "model").digest for folder in folders}
    assert digests == RESULTS["digests"]


def test_the_same_requests_give_the_same_answers():
    with LocalLLM(DATA / "model") as llm:
        for kind in RESULTS["digests"]:
            (completion,) = llm.generate([[1, 2, 3]], greedy(4), DATA / "adapters" / kind)
            assert_same_answer(
                [(token.id, token.logprob) for token in completion.tokens], f"loaded-{kind}"
            )
        (seeded,) = llm.generate(
            [[1, 2, 3]], greedy(8, temperature=1, seed=7), DATA / "adapters/plain"
        )
    assert seeded.token_ids == RESULTS["seeded"]


@in_loop
async def test_the_state_directory_opens_whole(base, state_dir):
    await rescan(await start_registry(base, state_dir, "first", **SETTINGS))
    registry = await start_registry(base, state_dir, "second", **SETTINGS)
    store = AdapterStore(str(state_dir / "adapters"))
    weights = Checkpoint(DATA / "model", base.spec)

    stored = json.loads((state_dir / "registry.json").read_text())["records"]
    assert {name: record["info"] for name, record in stored.items()} == {
        name: record["info"] for name, record in RECORDS.items()
    }
    for name, record in RECORDS.items():
        info = (await registry.resolve(name)).info
        assert (info.digest, list(info.eos_token_ids)) == (
            record["info"]["digest"],
            record["info"]["end_tokens"],
        )
        assert store.load(info, weights).updates
        if info.has_tokenizer:
            assert Tokenizer(store.tokenizer_folder(info.digest)).vocabulary.token_id("<|turn|>")
        assert (await registry.resolve(f"{name}@{info.digest[:12]}")).info == info
    assert registry.pinned.keys() == {"dora", "loaded-head"}
    with pytest.raises(UnknownModelError):
        await registry.resolve("saved_norms")


@in_loop
async def test_a_released_version_is_the_first_of_its_history(base, state_dir):
    registry = await start_registry(base, state_dir, **SETTINGS)
    await registry.load("loaded-plain", "dora", replace=True, pinned=None)
    await rescan(registry)
    binding = (await start_registry(base, state_dir, **SETTINGS)).log.table.names["loaded-plain"]
    digests = [RESULTS["digests"][kind] for kind in ("dora", "plain")]
    assert [version.info.digest for version in binding.versions] == digests
    assert binding.previous == f"loaded-plain@{digests[1]}"
    assert json.loads((state_dir / "registry.json").read_text())["format"] == 2


@in_loop
async def test_the_state_directory_adopts_the_first_model_that_opens_it(base, state_dir, tmp_path):
    await start_registry(base, state_dir, **SETTINGS)
    other = ModelLocation.find(str(make_model(tmp_path / "other", seed=1, num_hidden_layers=1)))
    with pytest.raises(ConfigError, match="other weights"):
        await start_registry(other, state_dir, **SETTINGS)


@pytest.mark.exhaustive
def test_a_server_on_the_state_directory_gives_the_same_answers(state_dir):
    flags = (
        "--adapter-dir",
        DATA / "adapters",
        "--lora-modules",
        f"from-flag={DATA / 'adapters/dora'}",
    )
    with serving(DATA / "model", "--state-dir", state_dir, *flags) as server:
        for name in RESULTS["answers"]:
            assert_same_answer(server.bits(name), name)
        for deployment in ("Ingress", "Replica", "Controller"):
            assert server.actors(deployment)
