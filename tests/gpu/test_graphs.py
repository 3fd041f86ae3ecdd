"""Graphs, the self-check and the pool's size, on a fake for CUDA."""

import logging
import re
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from triton.runtime.interpreter import InterpretedFunction

from lora_kernels.triton import TritonBackend
from lora_serve.adapters.canonical import Adapter
from lora_serve.checkpoint.locate import read_spec
from lora_serve.checkpoint.weights import Checkpoint
from lora_serve.config import EngineConfig
from lora_serve.engine.dummy_batch import DummySeq, dummy_plan
from lora_serve.errors import ConfigError
from lora_serve.model.distributed import SingleRank
from lora_serve.model.lora.mapping import LoRABatch
from lora_serve.worker.cuda import capture as capturing
from lora_serve.worker.cuda import dummy_adapters, self_check
from lora_serve.worker.cuda.capture import UNCAPTURED
from lora_serve.worker.cuda.checking import runner_like
from lora_serve.worker.cuda.dummy_adapters import make_dummy_adapters
from lora_serve.worker.graphs import GPU_MIXED_SIZES, GPU_SIZES, GraphConfig
from lora_serve.worker.startup import memory, warmup
from lora_serve.worker.worker import Worker
from tests.gpu.fake_cuda import FakeCuda
from tests.interpreter import DEVICE
from tests.local import LocalLLM, error_against, greedy
from tests.tiny import VARIANTS, make_adapter, make_model, reference_logprobs

pytestmark = pytest.mark.skipif(DEVICE.type == "cuda", reason="test_generation runs real graphs")
SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
SMALL_HYBRID = SMALL | {
    "num_hidden_layers": 2,
    "layer_types": ["full_attention", "linear_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
}
OTHER_FAMILIES = ["granite", "phi3", "gemma2", "gemma4_text", "gemma4_moe", "qwen3_5_moe_text"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), **SMALL)


@pytest.fixture
def cuda(monkeypatch, launches):
    cuda = FakeCuda()
    # Each idle program costs the interpreter.
    monkeypatch.setattr("lora_serve.worker.graphs.MAX_RANK", 32)
    monkeypatch.setattr("lora_serve.worker.worker.cuda_of", lambda device: cuda)
    return cuda


def capture_on_first_use(llm, cuda, sizes=GPU_SIZES, mixed_sizes=()):
    (worker,) = llm.executor.shards
    config = GraphConfig(cuda.capture, sizes, mixed_sizes)
    worker.runner = runner_like(worker.runner, config)


def has_graphs(worker):
    return worker.runner.layers.graph_config is not None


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
        # Loaded now, they join the later steps together.
        llm.generate([[1]] * 4, greedy(1), [a, b, c, d])
        capture_on_first_use(llm, cuda)
        generate_and_check(llm, model, [None] * 4, [[1], [2], [3], [4]], tokens=1)
        generate_and_check(llm, model, [a] * 4, [[1], [2], [3], [4]], tokens=1)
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


@pytest.mark.slow
def test_a_state_is_carried_through_padded_replays_and_past_drafts(tmp_path, cuda):
    model = make_model(tmp_path / "model", "qwen3_5_text", **SMALL_HYBRID)
    medusa = VARIANTS["medusa_v2"](tmp_path / "medusa", model)
    with LocalLLM(model, kernel_backend="triton") as llm:
        llm.generate([[1]], greedy(1), [medusa])
        capture_on_first_use(llm, cuda)
        generate_and_check(llm, model, [None, medusa], [[1], [4, 5]], tokens=4)
    assert any((plan.state_lens < plan.query_lens).any() for plan in llm.executor.plans)
    assert len(cuda.graphs) < len(cuda.replayed)
    assert all("scan_tokens" in graph.kernels for graph in cuda.graphs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mixtral", SMALL | {"sliding_window": 3}),
        ("qwen3_5_text", SMALL_HYBRID),
        *(pytest.param(family, {}, marks=pytest.mark.exhaustive) for family in OTHER_FAMILIES),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_mixed_graph_serves_chunks_of_prompts_beside_decodes(tmp_path, cuda, family, settings):
    model = make_model(tmp_path / "model", family, **settings)
    adapter = VARIANTS["plain"](tmp_path / "adapter", model)
    with LocalLLM(model, kernel_backend="triton", max_num_batched_tokens=12) as llm:
        llm.generate([[1]], greedy(1), [adapter])
        capture_on_first_use(llm, cuda, sizes=(1,), mixed_sizes=(12,))
        llm.executor.plans.clear()
        generate_and_check(llm, model, [None, adapter], [[5, 6], list(range(3, 22))])
    assert [plan.query_lens.tolist() for plan in llm.executor.plans] == [[2, 10], [1, 9], [1]]
    mixed, decode = cuda.graphs
    assert cuda.replayed == [mixed, mixed, decode]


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


def open_worker(model, *answers, **options):
    options = {"pool_memory": "2MiB", "max_num_batched_tokens": 2, "max_model_len": 16} | options
    config = EngineConfig(model=str(model), kernel_backend="triton", dtype="float32", **options)
    return Worker(
        config, partial(Checkpoint, model, read_spec(model)), None, WithPeer(*answers), DEVICE
    )


@pytest.fixture
def only_the_checked_graph(monkeypatch):
    monkeypatch.setattr(capturing, "capture_plans", lambda *args, **kwargs: [])
    monkeypatch.setattr(warmup, "run_steps", lambda runner: None)


@pytest.mark.slow
def test_start_up_captures_every_graph_and_passes_its_check(model, cuda, caplog):
    worker = open_worker(model)
    worker.warm_up()
    assert [graph.kernels.count("shrink") for graph in cuda.graphs] == [4, 4, 2, 0] * 2
    has_gains = ["gain_and_bias" in graph.kernels for graph in cuda.graphs]
    assert has_gains == [True, False, False, False] * 2
    assert not caplog.records
    assert not worker.runner.lora_manager.residents
    worker.step(dummy_plan([DummySeq(1)], range(1)))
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
        open_worker(model).warm_up()
    assert "norm" not in str(caught.value)


@pytest.mark.usefixtures("only_the_checked_graph", "cuda")
@pytest.mark.slow
def test_the_check_covers_head_norms_experts_and_cache_groups(tmp_path, monkeypatch):
    layer_types = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 3}
    windowed = {"use_sliding_window": True, "num_hidden_layers": 2} | layer_types
    open_worker(make_model(tmp_path / "qwen3", "qwen3", **SMALL | windowed)).warm_up()

    norm_heads, route, combine = (
        TritonBackend.norm_heads,
        TritonBackend.route,
        TritonBackend.combine,
    )
    monkeypatch.setattr(TritonBackend, "norm_heads", lambda *args: norm_heads(*args) * 0.9)
    monkeypatch.setattr(TritonBackend, "route", lambda self, x, *rest: route(self, -x, *rest))
    monkeypatch.setattr(TritonBackend, "combine", lambda *args: combine(*args) * 0.9)
    with pytest.raises(ConfigError, match=r"norm_heads is off.*; route chose.*; combine is off"):
        open_worker(make_model(tmp_path / "moe", "qwen3_moe", **SMALL)).warm_up()


@pytest.mark.usefixtures("only_the_checked_graph", "cuda")
@pytest.mark.slow
def test_the_check_keeps_the_graphs_of_a_delta_net_and_refuses_a_wrong_state(tmp_path, monkeypatch):
    model = make_model(tmp_path, "qwen3_5_text", **SMALL_HYBRID)
    worker = open_worker(model)
    worker.warm_up()
    assert has_graphs(worker)

    delta_net = TritonBackend.delta_net

    def keep_drafts(self, qkv, zba, layer, batch):
        query_lens = batch.query_start_loc.diff()
        return delta_net(self, qkv, zba, layer, replace(batch, state_lens=query_lens))

    monkeypatch.setattr(TritonBackend, "delta_net", keep_drafts)
    with pytest.raises(ConfigError, match="GPU: delta_net's state is off"):
        open_worker(model).warm_up()


@pytest.mark.exhaustive
@pytest.mark.usefixtures("only_the_checked_graph", "cuda")
@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_other_families_pass_the_check(tmp_path, family, caplog):
    worker = open_worker(make_model(tmp_path, family), max_num_batched_tokens=9, max_num_seqs=2)
    worker.warm_up()
    assert worker.runner.layers.buffers.mixed_sizes
    assert not caplog.records


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text"])
def test_the_dummy_adapters_reach_every_kind_of_layer(tmp_path, family):
    spec = read_spec(make_model(tmp_path, family))
    on_attention, on_linears, _ = make_dummy_adapters(spec)
    assert on_attention.updates
    reached = {spec.layers[site.layer] for site in on_linears.updates if site.layer is not None}
    assert reached == set(spec.layers)


@pytest.mark.usefixtures("only_the_checked_graph")
@pytest.mark.slow
def test_a_wrong_replay_turns_graphs_off(model, cuda, monkeypatch, caplog):
    def capture_with_stale_rows(work):
        result = work()
        return lambda: result

    monkeypatch.setattr(cuda, "capture", capture_with_stale_rows)
    worker = open_worker(model)
    worker.warm_up()
    assert not has_graphs(worker)
    assert "a replay changed the log-probabilities" in caplog.text


@pytest.mark.usefixtures("only_the_checked_graph")
@pytest.mark.slow
def test_a_wrong_mixed_replay_turns_only_mixed_graphs_off(model, cuda, monkeypatch, caplog):
    capture = cuda.capture

    def forget_the_wide_launch(work):
        replay = capture(work)
        graph = cuda.graphs[-1]
        launches = [action for action in graph.actions if action.keywords.get("LANES", 0) > 16]
        graph.actions = [action for action in graph.actions if action not in launches]
        return replay

    monkeypatch.setattr(cuda, "capture", forget_the_wide_launch)
    monkeypatch.setattr(self_check, "check_kernels", lambda *args: None)
    monkeypatch.setattr("lora_serve.worker.cuda.check_plans._SHORT_PROMPT_LENS", (1,))
    monkeypatch.setattr(dummy_adapters, "make_dummy_adapters", adapters_that_do_nothing)
    worker = open_worker(model, max_num_batched_tokens=9, max_num_seqs=2)
    worker.warm_up()
    assert has_graphs(worker)
    assert not worker.runner.layers.buffers.mixed_sizes
    assert "Serving prompts without CUDA graphs: a replay changed" in caplog.text


def adapters_that_do_nothing(spec):
    """They spare the interpreter most of its work."""
    return [Adapter({}, spec.vocab_size)] * 3


@pytest.mark.usefixtures("only_the_checked_graph", "cuda")
@pytest.mark.slow
def test_wrong_attention_and_products_give_way_to_simpler_ones(tmp_path, monkeypatch, caplog):
    run = InterpretedFunction.run

    def run_wrongly(kernel, *args, **kwargs):
        if kernel.fn.__name__ == "quantized_product":
            raise RuntimeError("out of resource: shared memory")
        if kernel.fn.__name__ == "attend_to_pages" and kwargs["num_stages"] > 1:
            kwargs["SCALE"] = 0.0
        return run(kernel, *args, **kwargs)

    monkeypatch.setattr(InterpretedFunction, "run", run_wrongly)
    monkeypatch.setattr(dummy_adapters, "make_dummy_adapters", adapters_that_do_nothing)
    worker = open_worker(make_model(tmp_path, **SMALL, hidden_size=16), quantization="int4")
    worker.warm_up()
    assert has_graphs(worker)
    (message,) = caplog.messages
    assert re.search(
        r"slowly: attention splits no context.*; quantised weights are written", message
    )
    assert re.search(r"linear failed \(RuntimeError: out of resource.*; attend is off", message)


@pytest.mark.parametrize(
    ("num_timely", "kept"), [(99, GPU_MIXED_SIZES), (2, (128, 256, 512)), (0, (512,))]
)
def test_capture_starts_with_the_largest_and_ends_in_time(model, monkeypatch, num_timely, kept):
    worker = open_worker(model, max_num_batched_tokens=4096, max_num_seqs=8, max_model_len=100)
    runner = runner_like(worker.runner, UNCAPTURED)
    buffers = runner.layers.buffers
    shapes = []

    def note_shape(plan):
        loras = LoRABatch(plan.token_lora_indices, [], worker.pool, max_segment_len=1)
        shapes.append(buffers.shape_for(plan, loras))

    clock = iter([0] * (1 + num_timely) + [capturing.CAPTURE_SECONDS + 1] * 2)
    monkeypatch.setattr(capturing, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    monkeypatch.setattr(runner, "step", note_shape)
    capturing.capture_all(runner, adapters=[])
    assert tuple(buffers.mixed_sizes) == kept
    assert [shape.num_tokens for shape in shapes[:5]] == [512, 8, 4, 2, 1]
    assert tuple(sorted(shape.max_query_len for shape in shapes)) == (1, 2, 4, 8, *kept)

    note_shape(dummy_plan([DummySeq(100), *[DummySeq(1)] * 7], range(99)))
    assert shapes[-1].num_tokens == min(size for size in kept if size >= 107)
    note_shape(dummy_plan([DummySeq(57)] * 9, range(99)))
    assert shapes[-1] is None


@pytest.mark.usefixtures("only_the_checked_graph")
@pytest.mark.slow
def test_a_capture_that_raises_names_the_way_around_it(model, cuda, monkeypatch):
    monkeypatch.setattr(
        cuda, "capture", raising(RuntimeError("operation not permitted when capturing"))
    )
    with pytest.raises(ConfigError, match=r"not permitted.*LORA_SERVE_NO_CUDA_GRAPHS=1"):
        open_worker(model).warm_up()

    monkeypatch.setenv("LORA_SERVE_NO_CUDA_GRAPHS", "1")
    worker = open_worker(model)
    worker.warm_up()
    assert not has_graphs(worker)


@pytest.mark.usefixtures("cuda")
def test_a_kernel_that_faults_is_not_blamed_on_graphs(model, monkeypatch):
    monkeypatch.setattr(
        TritonBackend, "norm", raising(RuntimeError("CUDA error: an illegal memory access"))
    )
    with pytest.raises(
        ConfigError, match=r"kernels failed.*illegal memory.*DISABLE_MMA_V3=1.*portable"
    ):
        open_worker(model).warm_up()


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
        open_worker(model).warm_up()
    assert enabled == [True, False, False]
    assert flags.flash_sdp_enabled()


@pytest.mark.usefixtures("only_the_checked_graph")
@pytest.mark.slow
def test_shards_agree_on_the_outcome(model, cuda, caplog):
    with pytest.raises(ConfigError, match="another shard"):
        open_worker(model, True, True).warm_up()
    assert not cuda.graphs

    worker = open_worker(model, False, False, True)
    with caplog.at_level(logging.WARNING):
        worker.warm_up()
    assert not has_graphs(worker)
    assert "another shard" in caplog.text


def test_the_pool_takes_what_the_tightest_shard_has_left(model, cuda, monkeypatch):
    trials = []
    monkeypatch.setattr(Worker, "warm_up", lambda worker: trials.append(worker.capacity))
    monkeypatch.setattr(memory, "trial_pool_bytes", lambda cache_spec: 2**20)
    for peer, expected in (2**30, cuda.spare_bytes() + 2**20), (2**21, 2**21):
        capacity = open_worker(model, peer, pool_memory=None).capacity
        assert capacity.num_pages == expected // capacity.page_bytes
    assert len(trials) == 2
    with pytest.raises(ConfigError, match="no memory for KV; lower --max-num-batched-tokens"):
        open_worker(model, -5, pool_memory=None)


@pytest.mark.usefixtures("cuda")
def test_the_context_is_what_the_tightest_shard_holds(model, monkeypatch):
    monkeypatch.setattr(Worker, "warm_up", lambda worker: None)
    monkeypatch.setattr(memory, "trial_pool_bytes", lambda cache_spec: 2**20)
    peer_bytes = 8 * open_worker(model).capacity.page_bytes
    worker = open_worker(model, peer_bytes, pool_memory=None, max_model_len=None)
    assert worker.capacity.max_model_len == 96

    with pytest.raises(
        ConfigError, match=r"--tensor-parallel-size.* --max-model-len to 96$"
    ) as caught:
        open_worker(model, peer_bytes, pool_memory=None, max_model_len=97)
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
        open_worker(model).warm_up()
