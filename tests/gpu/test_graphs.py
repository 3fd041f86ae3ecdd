"""Graphs, the self-check and the pool's size, on a stand-in for CUDA that freezes what a graph freezes."""

import logging
from functools import partial
from unittest.mock import patch

import pytest
import torch

from lora_kernels.triton import TritonBackend
from lora_serve.checkpoint.locate import read_spec
from lora_serve.checkpoint.weights import Checkpoint
from lora_serve.config import EngineConfig
from lora_serve.engine.dummy_batch import DummySeq, dummy_plan
from lora_serve.errors import ConfigError
from lora_serve.model.distributed import SingleRank
from lora_serve.worker import settings
from lora_serve.worker.cuda import self_check
from lora_serve.worker.graphs import DecodeGraphs
from lora_serve.worker.worker import Worker
from tests.gpu.stand_in import FrozenCuda
from tests.interpreter import DEVICE
from tests.local import LocalLLM, error_against, greedy
from tests.tiny import VARIANTS, make_adapter, make_model, reference_logprobs

pytestmark = pytest.mark.skipif(DEVICE.type == "cuda", reason="test_generation runs real graphs")
SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), **SMALL)


@pytest.fixture
def cuda(monkeypatch, launches):
    cuda = FrozenCuda()
    # Each idle program costs the interpreter.
    monkeypatch.setattr("lora_serve.worker.input_batch.MAX_RANK", 32)
    monkeypatch.setattr("lora_serve.worker.worker.cuda_of", lambda device: cuda)
    return cuda


def capture_on_first_use(llm, cuda):
    (shard,) = llm.executor.shards
    shard.runner.graphs = DecodeGraphs(
        shard.runner.decoder, shard._parts, shard.pool, shard.capacity, cuda.capture
    )
    return shard.runner.graphs


def generate_and_check(llm, model, adapters, prompts, tokens=2):
    for adapter, completion in zip(
        adapters, llm.generate(prompts, greedy(tokens), adapters), strict=True
    ):
        logprobs = reference_logprobs(
            model, adapter, [*completion.prompt_token_ids, *completion.token_ids]
        )
        assert error_against(logprobs, completion) < 1e-3


@pytest.mark.slow
def test_captured_with_one_segment_and_replayed_with_four_then_two(tmp_path, model, cuda):
    a, b, c, d = (
        make_adapter(tmp_path / str(rank), model, rank, r=rank) for rank in (1, 5, 32, 17)
    )
    with LocalLLM(model, kernel_backend="triton") as llm:
        llm.generate(
            [[1]] * 4, greedy(1), [a, b, c, d]
        )  # Loaded now, they join the later steps together.
        graphs = capture_on_first_use(llm, cuda)
        generate_and_check(llm, model, [None] * 4, [[1], [2], [3], [4]], tokens=1)
        generate_and_check(llm, model, [a] * 4, [[1], [2], [3], [4]], tokens=1)
        graphs.mode = "replay"
        generate_and_check(llm, model, [d, c, b, a], [[5], [6], [7], [8]])
        generate_and_check(llm, model, [c, None, b], [list(range(17)), [2], [3]])
        generate_and_check(llm, model, [None] * 3, [[9], [8], [7]], tokens=1)
        too_high = make_adapter(tmp_path / "too-high", model, r=33, target_modules=["o_proj"])
        generate_and_check(llm, model, [too_high], [[1]], tokens=1)
    base, lora = cuda.graphs
    assert cuda.replayed == [base, lora, lora, lora, lora, base]
    assert "shrink" not in base.kernels
    assert lora.kernels.count("shrink") == lora.kernels.count("expand") == 4


@pytest.mark.slow
def test_experts_drafts_and_gains_are_replayed(tmp_path, cuda):
    model = make_model(tmp_path / "model", "mixtral", **SMALL)
    experts, dora = (VARIANTS[name](tmp_path / name, model) for name in ("experts_split", "dora"))
    medusa = VARIANTS["medusa_v2"](tmp_path / "medusa", model)
    with LocalLLM(model, kernel_backend="triton") as llm:
        llm.generate([[1]] * 3, greedy(1), [experts, dora, medusa])
        capture_on_first_use(llm, cuda)
        generate_and_check(llm, model, [dora, experts, medusa], [[1], [2], [4, 5]], tokens=3)
    assert any(drafts for plan in llm.executor.plans for _, drafts in plan.drafters)
    assert len(cuda.graphs) < len(cuda.replayed) == 3


def raising(error):
    def call(*args, **kwargs):
        raise error

    return call


class WithPeer(SingleRank):
    """As if there were another shard, which sends `answers` in turn and then agrees."""

    def __init__(self, *answers):
        self._answers = iter(answers)

    def all_gather(self, x):
        return [x, torch.tensor([next(self._answers, int(x))])]


def open_shard(model, *answers, **options):
    options = {"pool_memory": "2MiB", "max_num_batched_tokens": 2, "max_model_len": 16} | options
    config = EngineConfig(model=str(model), kernel_backend="triton", dtype="float32", **options)
    return Worker(
        config, partial(Checkpoint, model, read_spec(model)), None, WithPeer(*answers), DEVICE
    )


@pytest.fixture
def only_the_checked_graph(monkeypatch):
    plans = self_check.capture_plans
    monkeypatch.setattr(self_check, "capture_plans", lambda *args: plans(*args)[:1])
    monkeypatch.setattr("lora_serve.worker.worker.warm_up_plans", lambda *args: [])


@pytest.mark.slow
def test_start_up_captures_every_graph_and_passes_its_check(model, cuda, caplog):
    shard = open_shard(model)
    shard.warm_up()
    assert [graph.kernels.count("shrink") for graph in cuda.graphs] == [4, 4, 2, 0] * 2
    assert ["gain_and_bias" in graph.kernels for graph in cuda.graphs] == [
        True,
        False,
        False,
        False,
    ] * 2
    assert shard.runner.graphs.mode == "replay"
    assert not caplog.records
    assert not shard._installed
    shard.step(dummy_plan([DummySeq(1)], range(1)))
    assert cuda.replayed[-1] is cuda.graphs[-1]


@pytest.mark.usefixtures("only_the_checked_graph", "cuda")
@pytest.mark.slow
def test_wrong_kernels_are_named_and_refused(model, monkeypatch):
    add_lora, attend = TritonBackend.add_lora, TritonBackend.attend
    monkeypatch.setattr(
        TritonBackend, "add_lora", lambda self, y, x, *rest: add_lora(self, y, x * 0.9, *rest)
    )
    monkeypatch.setattr(TritonBackend, "attend", lambda *args: attend(*args).roll(1, 0))
    with pytest.raises(
        ConfigError, match=r"add_lora is off by .* row \d.*; attend is off .* portable"
    ) as caught:
        open_shard(model).warm_up()
    assert "norm" not in str(caught.value)


@pytest.mark.usefixtures("only_the_checked_graph")
@pytest.mark.slow
def test_a_wrong_replay_turns_graphs_off(model, cuda, monkeypatch, caplog):
    def capture_with_stale_rows(work):
        result = work()
        return lambda: result

    monkeypatch.setattr(cuda, "capture", capture_with_stale_rows)
    shard = open_shard(model)
    shard.warm_up()
    assert shard.runner.graphs is None
    assert "a replay changed the log-probabilities" in caplog.text


@pytest.mark.usefixtures("only_the_checked_graph")
@pytest.mark.slow
def test_a_capture_that_raises_names_the_way_around_it(model, cuda, monkeypatch):
    monkeypatch.setattr(
        cuda, "capture", raising(RuntimeError("operation not permitted when capturing"))
    )
    with pytest.raises(ConfigError, match=r"not permitted.*LORA_SERVE_NO_CUDA_GRAPHS=1"):
        open_shard(model).warm_up()

    monkeypatch.setenv("LORA_SERVE_NO_CUDA_GRAPHS", "1")
    shard = open_shard(model)
    shard.warm_up()
    assert shard.runner.graphs is None


@pytest.mark.usefixtures("cuda")
def test_a_kernel_that_faults_is_not_blamed_on_graphs(model, monkeypatch):
    monkeypatch.setattr(
        TritonBackend, "norm", raising(RuntimeError("CUDA error: an illegal memory access"))
    )
    with pytest.raises(
        ConfigError, match=r"kernels failed.*illegal memory.*DISABLE_MMA_V3=1.*portable"
    ):
        open_shard(model).warm_up()


@pytest.mark.usefixtures("cuda")
def test_the_reference_uses_no_fused_attention(model, monkeypatch):
    flags = torch.backends.cuda
    enabled = []

    def note_and_stop(*args, **kwargs):
        enabled.append(flags.math_sdp_enabled())
        enabled.append(flags.cudnn_sdp_enabled() or flags.flash_sdp_enabled())
        enabled.append(flags.mem_efficient_sdp_enabled())
        raise ConfigError("seen enough")

    monkeypatch.setattr(
        "lora_kernels.portable.attention.scaled_dot_product_attention", note_and_stop
    )
    with pytest.raises(ConfigError, match="seen enough"):
        open_shard(model).warm_up()
    assert enabled == [True, False, False]
    assert flags.flash_sdp_enabled()


@pytest.mark.usefixtures("only_the_checked_graph")
@pytest.mark.slow
def test_shards_agree_on_the_outcome(model, cuda, caplog):
    with pytest.raises(ConfigError, match="another shard"):
        open_shard(model, True, True).warm_up()
    assert not cuda.graphs

    shard = open_shard(model, False, False, True)
    with caplog.at_level(logging.WARNING):
        shard.warm_up()
    assert shard.runner.graphs is None
    assert "another shard" in caplog.text


def test_the_pool_takes_what_the_tightest_shard_has_left(model, cuda, monkeypatch):
    trials = []
    monkeypatch.setattr(Worker, "warm_up", lambda shard: trials.append(shard.pool.bytes.numel()))
    monkeypatch.setattr(settings, "trial_pool_bytes", lambda layout: 2**20)
    for peer, expected in (2**30, cuda.spare_bytes() + 2**20), (2**21, 2**21):
        capacity = open_shard(model, peer, pool_memory=None).capacity
        assert capacity.num_pages == expected // capacity.page_bytes
    assert len(trials) == 2
    with pytest.raises(ConfigError, match="no memory for KV; lower --max-num-batched-tokens"):
        open_shard(model, -5, pool_memory=None)


@pytest.mark.usefixtures("cuda")
def test_the_context_is_what_the_tightest_shard_holds(model, monkeypatch):
    monkeypatch.setattr(Worker, "warm_up", lambda shard: None)
    monkeypatch.setattr(settings, "trial_pool_bytes", lambda layout: 2**20)
    peer_bytes = 8 * open_shard(model).capacity.page_bytes
    assert (
        open_shard(model, peer_bytes, pool_memory=None, max_model_len=None).capacity.max_model_len
        == 96
    )

    with pytest.raises(
        ConfigError, match=r"--tensor-parallel-size.* --max-model-len to 96$"
    ) as caught:
        open_shard(model, peer_bytes, pool_memory=None, max_model_len=97)
    assert "--pool-memory" not in str(caught.value)


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize(
    ("where", "advice"),
    [
        (
            "lora_kernels.interface.Backend.pack",
            "the weights.*--dtype bfloat16.*--tensor-parallel-size",
        ),
        ("lora_kernels.pool.huge_bytes", "a pool of 2 MiB; lower --pool-memory$"),
        (
            "lora_kernels.triton.TritonBackend.norm",
            "steps; lower --pool-memory.*--max-num-batched-tokens",
        ),
    ],
    ids=["weights", "pool", "warm-up"],
)
@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("Tried to allocate"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"),
    ],
    ids=["torch", "cublas"],
)
def test_a_lack_of_memory_says_what_to_change(model, where, advice, error):
    with patch(where, raising(error)), pytest.raises(ConfigError, match=advice):
        open_shard(model).warm_up()
