"""TRL's own client and rollout loop, unpatched."""

import asyncio
import multiprocessing
from types import SimpleNamespace

import aiohttp
import pytest
from accelerate import PartialState
from transformers import AutoTokenizer

from lora_serve.text.tokenizer import Tokenizer
from tests.api.engine_service import EngineService
from tests.api.serving import serving
from tests.tiny import reference_logprobs, reference_model

pytestmark = pytest.mark.slow

PROMPT = [5, 6, 7, 8]


@pytest.fixture(scope="module")
def trl():
    """TRL's module of the trainer, which takes seconds to import."""
    from trl.trainer import async_grpo_trainer

    PartialState(cpu=True)
    yield async_grpo_trainer
    PartialState._reset_state()


@pytest.fixture
def config(trl, tmp_path):
    def make(server, **settings):
        return trl.AsyncGRPOConfig(
            tmp_path, vllm_server_base_url=server.url, use_cpu=True, bf16=False, **settings
        )

    return make


@pytest.fixture
def in_rollout_loop(trl, folders):
    """Gives a function that starts a loop for the policy's third version, and awaits `work`."""

    def run(config, work):
        loop = trl.AsyncRolloutLoop(
            config,
            model_name="base",
            lora_name="policy",
            model_version_value=multiprocessing.Value("i", 3),
            dataset=[],
            reward_funcs=[len],
            processing_class=AutoTokenizer.from_pretrained(folders["base"]),
            eos_token_ids=[1],
            rollout_buffer=None,
            token_allowance=None,
            heartbeat_value=None,
            failed_event=None,
            exception_info_queue=None,
            metrics_queue=SimpleNamespace(put_nowait=lambda metrics: None),
        )

        async def start_and_work():
            async with aiohttp.ClientSession() as loop.session:
                await loop._check_sampling_replay()
                return await work(loop)

        try:
            return loop._loop.run_until_complete(start_and_work())
        finally:
            loop._loop.close()

    return run


def test_the_client_chooses_to_send_adapters_and_does(trl, config, scripted, folders):
    client = trl.AsyncVLLMClient(scripted.url, timeout=30)
    client.wait_for_server_ready()
    assert client.get_max_model_len() == scripted.service.limits.max_model_len
    policy = reference_model(folders["base"], folders["narrow"])
    assert trl.select_adapter_sync(client.get_server_info(), policy, config(scripted))

    client.pause()
    client.load_lora_adapter("policy-v1", "step-1")
    client.resume()
    assert scripted.complete(model="policy-v1").status_code == 200
    client.unload_lora_adapter("policy-v1")
    assert scripted.complete(model="policy-v1").status_code == 404


def test_the_loop_sizes_itself_from_the_gauges(config, in_rollout_loop, scripted):
    async def poll_once(loop):
        await loop._init_kv_cap()
        stop = asyncio.Event()
        reported = {}
        loop._metrics_poll_s = 0.01
        loop._push_metrics = lambda metrics: (reported.update(metrics), stop.set())
        await asyncio.wait_for(loop._control_loop(stop), 30)
        return reported

    assert in_rollout_loop(config(scripted), poll_once) == {
        "rollout/concurrency_cap": 2 * 8192 // scripted.service.limits.max_model_len,
        "rollout/vllm_kv_cache_usage_frac": 0.25,
        "rollout/vllm_running_requests": 6,
        "rollout/vllm_queued_requests": 4,
        "rollout/vllm_preemption_count": 0,
    }


def test_the_loop_refuses_a_temperature_with_raw_log_probabilities(
    config, in_rollout_loop, scripted
):
    with pytest.raises(RuntimeError, match="--logprobs-mode processed_logprobs"):
        in_rollout_loop(config(scripted, temperature=0.7), None)


def test_a_rollout_has_the_log_probabilities_of_peft(config, in_rollout_loop, folders):
    mode = {"logprobs_mode": "processed_logprobs"}
    with (
        EngineService(folders["base"], {"policy-v3": folders["wide"]}, **mode) as service,
        serving(service, Tokenizer(folders["base"]), **mode) as server,
    ):
        turn = in_rollout_loop(
            config(server, temperature=0.7, max_completion_length=6),
            lambda loop: loop.generate_one_turn(PROMPT),
        )

    raw = reference_logprobs(folders["base"], folders["wide"], PROMPT + turn.output_ids)
    expected = (raw[len(PROMPT) - 1 : -1] / 0.7).log_softmax(-1)
    assert turn.output_ids
    for position, token_id in enumerate(turn.output_ids):
        row = expected[position]
        assert turn.output_log_probs[position] == pytest.approx(row[token_id].item(), abs=1e-3)
        likeliest = row.topk(8)
        assert turn.output_sampler_ids[position, :8].tolist() == likeliest.indices.tolist()
        found = turn.output_sampler_logprobs[position, :8]
        assert found == pytest.approx(likeliest.values.numpy(), abs=1e-3)
