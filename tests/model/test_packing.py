"""An adapter that fits the pool is served, and its size in pages is known before it is packed."""

import pickle

import pytest
import torch

from lora_kernels.packed_adapter import AdapterPacker
from lora_kernels.pool import PoolLayout
from lora_serve.model.lora import packing
from tests.local import LocalLLM, assert_matches_peft, greedy
from tests.tiny import VARIANTS, make_adapter, make_medusa, make_model

SMALL_PAGES = {
    "hidden_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
}
LARGE_ADAPTERS = {
    "medusa_v1": lambda folder, model: make_medusa(folder, model, version=1, heads=2),
    "saved_head": lambda folder, model: make_adapter(folder, model, modules_to_save=["lm_head"]),
    "rank_1000": lambda folder, model: make_adapter(folder, model, r=1000, lora_alpha=100),
}


@pytest.fixture(scope="module")
def wide_vocabulary(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), vocab_size=49152, **SMALL_PAGES)


@pytest.mark.parametrize("kind", LARGE_ADAPTERS)
def test_an_adapter_of_thousands_of_pages_is_served(tmp_path, wide_vocabulary, kind):
    adapter = LARGE_ADAPTERS[kind](tmp_path, wide_vocabulary)
    with LocalLLM(wide_vocabulary, pool_memory="128MiB") as llm:
        (completion,) = llm.generate([[5, 6, 7]], greedy(4), adapter)
        (shard,) = llm.executor.shards
        info = llm._resolve(adapter)
        num_pages = shard.read_adapter(info).num_pages
        canonical = llm._store.load(info, llm._checkpoint)
    assert_matches_peft(wide_vocabulary, None if kind == "medusa_v1" else adapter, completion)
    assert bool(completion.drafted_tokens) == (kind == "medusa_v1")
    layout = packing.layout_of(shard.pool_format)
    assert num_pages > layout.num_direct_pages
    assert num_pages == packing.num_pages_needed(canonical, llm._checkpoint.spec, 1, layout)


@pytest.mark.parametrize("tp_size", [1, 2, 5])
def test_pages_are_counted_as_the_shards_report_them(tmp_path, model, monkeypatch, tp_size):
    names = [
        "plain",
        "dora",
        "larger_vocabulary",
        "trainable_tokens",
        "medusa_v1",
        "embedding_and_head",
    ]
    with LocalLLM(model, tp_size) as llm:
        infos = [llm._resolve(VARIANTS[name](tmp_path / name, model)) for name in names]
        reported = [llm.executor.read_adapter(info).num_pages for info in infos]
        adapters = [llm._store.load(info, llm._checkpoint) for info in infos]
        sent = pickle.dumps(llm.executor.shards[0].pool_format)
    assert b"torch" not in sent

    monkeypatch.delattr(AdapterPacker, "build")
    layout = packing.layout_of(pickle.loads(sent))
    spec = llm._checkpoint.spec
    assert [
        packing.num_pages_needed(adapter, spec, tp_size, layout) for adapter in adapters
    ] == reported


def test_the_page_list_counts_its_own_pages():
    layout = PoolLayout.smallest(3, torch.float32, torch.float32)
    for num_tiles in [*range(1530, 1540), *range(4560, 4580)]:
        matrix = torch.zeros(1, 1).expand(8, 64 * num_tiles)
        first_pass = AdapterPacker(layout)
        first_pass.add_matrix(matrix)
        second_pass = AdapterPacker(layout, max(first_pass.num_pages, first_pass.num_listed_pages))
        second_pass.add_matrix(matrix)
        assert second_pass.build().num_pages == first_pass.num_pages
