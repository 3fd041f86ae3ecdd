"""One server with one replica."""

import asyncio
import re
import shutil
import subprocess
import time
from pathlib import Path

import grpc
import httpx
import openai
import psutil
import pytest

from tests.api.agents.common import anthropic_client
from tests.api.agents.runs import run_agent, run_conversation
from tests.api.registry_service import push
from tests.cluster.server import BIN, all_at_once, eventually, request, serving
from tests.tiny import END_TOKEN, make_adapter

LIMITS = "--max-num-seqs 3 --max-queued-requests 5 --max-num-batched-tokens 16 --max-loras 4"


@pytest.fixture(scope="module")
def folder(tmp_path_factory, sources):
    folder = tmp_path_factory.mktemp("adapters")
    for name, source in zip(["a", "b", "spare", ".flag"], sources, strict=False):
        shutil.copytree(source, folder / name)
    broken = shutil.copytree(sources[0], folder / "broken")
    (broken / "adapter_model.safetensors").write_bytes(b"")
    return folder


@pytest.fixture(scope="module")
def state_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("state")


@pytest.fixture(scope="module")
def _server(model, folder, state_dir):
    flags = ["--adapter-dir", folder, "--lora-modules", f"flag={folder / '.flag'}"]
    flags += ["--state-dir", state_dir, "--kernel-backend", "cpu", "--host", "127.0.0.1"]
    flags += ["--max-model-len", 4000, "--pool-memory", "8MiB", *LIMITS.split()]
    with serving(model, *flags) as server:
        yield server


@pytest.fixture
def server(_server):
    """The server, whose names are put back after each test."""
    yield _server
    paths = {"a": "a", "b": "b", "spare": "spare", "flag": ".flag"}
    for name in _server.models() - {"base", "broken", *paths}:
        assert _server.unload(name).is_success
    for name, path in paths.items():
        assert _server.load(name, path, load_inplace=True, pinned=False).is_success


def replica(server):
    return server.replicas()[0]


def test_start_up_ends_with_a_request_that_works(server):
    eventually(lambda: "curl" in server.log)
    command = next(line for line in server.log.splitlines() if "curl" in line)
    assert '"choices"' in subprocess.run(command, shell=True, capture_output=True, text=True).stdout


def test_a_piped_log_has_neither_colours_nor_rays_prefix(server):
    server.http.post("/v1/completions", json=request("a", [1], 1), headers={"X-Request-Id": "bare"})
    eventually(lambda: re.search(r"^[\d-]+ [\d:,]+ INFO bare POST .* model=a ", server.log, re.M))
    assert "\x1b" not in server.log


@pytest.mark.parametrize("stream", [False, True])
def test_an_agent_and_anthropics_client_call_a_tool_and_finish(server, stream):
    """The model is random, so a grammar makes its call, and a bias ends its answer."""
    ending = {"logit_bias": {str(END_TOKEN): 100}}
    by_agent = run_agent(server.url, "a", stream=stream, tool_choice="weather", extra_body=ending)
    with anthropic_client(server) as client:
        by_anthropic = run_conversation(client, "a", stream=stream, **ending)
    assert {*by_agent.cities, *by_anthropic.cities} <= {"Oslo", "Lima"}
    assert len(by_agent.cities) == len(by_anthropic.cities) == 1


def test_the_openai_client_gets_each_adapters_own_answer(server, sources, expected):
    assert server.models() == {"base", "a", "b", "spare", "broken", "flag"}
    wanted = {"base": None, "a": sources[0], "b": sources[1], "flag": sources[3]}

    async def ask_all():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            options = {"prompt": [1, 2, 3], "max_tokens": 4, "temperature": 0, "logprobs": 0}
            calls = (
                client.completions.create(model=name, extra_body={"ignore_eos": True}, **options)
                for name in wanted
            )
            return await asyncio.gather(*calls)

    answers = [reply.choices[0].logprobs.token_logprobs for reply in asyncio.run(ask_all())]
    assert answers == [[logprob for _, logprob in expected(source)] for source in wanted.values()]
    assert len(set(map(tuple, answers))) == 4


def test_a_weighted_sum_and_a_grammar_reach_the_worker(server, sources, expected):
    scales = [{"name": "a", "scale": 0.5}, {"name": "b", "scale": -1}]
    assert server.bits("base", adapters=scales) == expected({sources[0]: 0.5, sources[1]: -1})
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"enum": ["yes"]}}}
    reply = server.post(
        "chat/completions",
        model="a",
        messages=[{"role": "user", "content": "?"}],
        response_format=schema,
    )
    assert reply.json()["choices"][0]["message"]["content"] == '"yes"'


def test_alternatives_echoed_prompts_and_cache_hits_cross_the_transport(server):
    prompt = range(1, 41)
    echoed = server.post("completions", **request("a", prompt, 2, echo=True, logprobs=3)).json()
    alternatives = echoed["choices"][0]["logprobs"]["top_logprobs"]
    assert len(alternatives) == 42
    assert all(alternatives[1:])
    again = server.post("completions", **request("a", prompt, 2, seed=2**62)).json()
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == 32


def test_errors_name_their_cause_and_fail_nobody_else(server, sources, expected):
    bodies = [
        request("nobody", [1], 1),
        request("broken", [1], 1),
        request("a", [1], 4000),
        request("a", [1, 2, 3], 4),
    ]
    unknown, broken, long, fine = all_at_once(
        lambda body: server.post("completions", **body), bodies
    )
    assert unknown.status_code == 404
    assert broken.status_code == 400
    assert "empty" in broken.text
    assert (long.status_code, long.json()["error"]["param"]) == (400, "max_tokens")
    assert fine.is_success


@pytest.mark.parametrize(
    "name", ["..", "../a", "/etc", "a/../..", "org/name", "s3://bucket/a", "a\0", ".", "x" * 999]
)
def test_a_request_reaches_nothing_outside_the_adapter_folder(server, name):
    assert server.post("completions", **request(name, [1], 1)).status_code == 404


def test_the_spellings_of_a_path_share_a_label_and_a_request_id_comes_back_once(server):
    for spelling in ("./spare", "././spare"):
        reply = server.http.post(
            "/v1/completions", json=request(spelling, [1], 1), headers={"X-Request-Id": "a b"}
        )
        assert reply.headers.get_list("x-request-id") == ["a b"]
    labels = server.http.get("/v1/traffic").json()["requests"]
    assert [label for label in labels if "spare" in label] == ["spare"]


def test_load_replace_pin_and_unload(server, folder, sources, expected):
    assert server.load("new", sources[4]).status_code == 403
    shutil.copytree(sources[4], folder / ".staging")
    assert server.load("new", folder / ".staging", pinned=True).is_success
    shutil.rmtree(folder / ".staging")
    eventually(lambda: "new" in replica(server)["pinned"])
    assert server.bits("new") == expected(sources[4])

    assert server.load("new", "b").status_code == 409
    assert server.load("new", "broken", load_inplace=True).is_client_error
    running = server.stream("new", max_tokens=500)
    first = next(running)
    assert server.load("new", "spare", load_inplace=True).is_success
    assert server.bits("new") == expected(sources[2])
    assert [first, *running] == expected(sources[4], max_tokens=500)

    assert server.post("pin_lora_adapter", lora_name="a", pinned=True).is_success
    assert "half" in server.post("pin_lora_adapter", lora_name="b", pinned=True).text
    assert server.unload("new").is_success
    assert server.post("completions", **request("new", [1], 1)).status_code == 404
    assert server.unload("new").status_code == 404


def test_a_replaced_version_is_freed_and_then_cached_if_it_is_asked_for(server, model, folder):
    def wait_for_a_report():
        num_requests = replica(server)["requests"]
        server.bits("base")
        eventually(lambda: replica(server)["requests"] > num_requests)
        time.sleep(1.5)  # two polls, in which the replica retires what it is going to

    old, new = (make_adapter(folder / f".v{seed}", model, seed, r=2) for seed in (40, 41))
    digest = push(server.http, "versioned", old).json()["digest"]
    answer = server.bits("versioned")
    eventually(lambda: "versioned" in replica(server)["resident"])
    num_bytes = replica(server)["pool"]["adapter_bytes"]
    assert push(server.http, "versioned", new).is_success
    eventually(lambda: replica(server)["pool"]["adapter_bytes"] < num_bytes)

    num_loads = replica(server)["loads"]
    for _ in range(2):
        assert server.bits(f"versioned@{digest}") == answer
        wait_for_a_report()
    assert replica(server)["loads"] == num_loads + 1
    assert server.unload("versioned").is_success


def test_folders_are_followed(server, folder, sources, expected):
    shutil.copytree(sources[4], folder / "late")
    assert server.bits("late") == expected(sources[4])
    (folder / "late/adapter_model.safetensors").write_bytes(b"half written")
    eventually(lambda: "adapter 'late' stale" in server.log)
    assert server.bits("late") == expected(sources[4])
    shutil.copytree(sources[5], folder / "late", dirs_exist_ok=True)
    eventually(lambda: server.bits("late") == expected(sources[5]), 10)
    assert server.unload("b").is_success
    shutil.rmtree(folder / "late")
    eventually(lambda: "late" not in server.models(), 10)
    assert "b" not in server.models()  # its folder is still there, and has been seen since
    assert server.load("b", "b").is_success


def test_a_replacement_that_cannot_fit_the_pool_is_refused(
    server, model, folder, sources, expected
):
    make_adapter(folder / ".huge", model, r=1024, modules_to_save=["embed_tokens", "lm_head"])
    reply = server.load("a", ".huge", load_inplace=True)
    assert reply.status_code == 400
    assert "raise --pool-memory" in reply.text
    assert server.bits("a") == expected(sources[0])


def test_a_damaged_copy_is_repaired_from_its_source_or_else_refused(
    server, model, folder, state_dir, expected
):
    for seed, name in enumerate(["mended", "lost"], 20):
        source = make_adapter(folder / f".{name}", model, seed)
        digest = server.load(name, source).json()["digest"]
        copy = state_dir / f"adapters/{digest}.safetensors"
        data = copy.read_bytes()
        copy.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    assert server.bits("mended") == expected(folder / ".mended")

    moved = (folder / ".lost").rename(folder / ".moved")
    reply = server.post("completions", **request("lost", [1], 1))
    assert reply.status_code == 400
    assert "is damaged" in reply.text
    assert server.load("lost", moved, load_inplace=True).is_success
    assert server.bits("lost") == expected(moved)


def has_torch(process):
    return any("libtorch" in region.path for region in process.memory_maps())


def test_adapters_are_validated_outside_the_controller_which_outlives_the_validator(
    server, model, folder, expected
):
    (controller,) = server.actors("Controller")
    (validator,) = server.actors("ValidatorActor")
    assert has_torch(validator)
    assert not has_torch(controller)
    assert not any(str(model) in region.path for region in controller.memory_maps())

    validator.kill()
    source = make_adapter(folder / ".after", model, seed=30)
    assert server.load("after", source).is_success
    assert server.bits("after") == expected(source)
    assert server.actors("Controller") == [controller]


def test_a_full_queue_gives_429_and_disconnects_free_it(server):
    client = httpx.Client(base_url=server.url, trust_env=False, timeout=1.5)
    body = request("a", [1], 3999, stream=True)

    def ask_and_hang_up(_):
        try:
            with client.stream("POST", "/v1/completions", json=body) as reply:
                if reply.is_success:
                    time.sleep(1.5)
                headers = reply.headers
                return reply.status_code, headers.get("retry-after"), headers["content-type"]
        except httpx.TimeoutException:
            return "queued"

    def is_empty():
        status = replica(server)
        return status["running"] == status["waiting"] == status["pool"]["kv_bytes"] == 0

    outcomes = all_at_once(ask_and_hang_up, range(12))
    assert outcomes.count((429, "1", "application/json")) == 4
    eventually(is_empty, 5)
    assert server.bits("a")


def test_unloading_everything_frees_the_pool(server):
    assert server.bits("a")
    eventually(lambda: replica(server)["pool"]["adapter_bytes"])
    for name in server.models() - {"base", "broken"}:
        assert server.unload(name).is_success
    eventually(lambda: replica(server)["pool"]["adapter_bytes"] == 0, 10)
    assert replica(server)["pool"]["bytes"] in range(7 * 2**20, 8 * 2**20 + 1)


def test_every_port_that_listens_beyond_loopback_asks_for_rays_token(server):
    exposed = {
        connection.laddr.port: " ".join(process.cmdline())
        for process in server.processes()
        for connection in process.net_connections("tcp")
        if connection.status == psutil.CONN_LISTEN and not connection.laddr.ip.endswith("127.0.0.1")
    }
    assert exposed
    for port, title in exposed.items():
        if "HAProxyManager" in title:
            assert httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).status_code == 401
            continue
        with (
            grpc.insecure_channel(f"127.0.0.1:{port}") as channel,
            pytest.raises(grpc.RpcError) as refusal,
        ):
            channel.unary_unary("/ray.serve.ASGIService/HandleRequest")(b"", timeout=10)
        assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED, title


def test_neither_the_dashboard_nor_the_autoscaler_was_started(server):
    """The dashboard's process would ask the cloud metadata addresses which cloud this is."""
    raylet = server.process_named("raylet")
    (flag,) = (flag for flag in raylet.cmdline() if flag.startswith("--log_dir="))
    # Ray opens a process's log before it starts the process, so even one that has ended shows.
    logs = {path.stem for path in Path(flag.removeprefix("--log_dir=")).iterdir()}
    assert {"raylet", "gcs_server"} <= logs
    assert not logs & {"dashboard", "monitor"}


def test_a_second_server_on_the_same_port_is_refused(server, model):
    command = [BIN / "lora-serve", "serve", model, "--port", str(server.port)]
    refused = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert refused.returncode == 1
    assert "cannot listen" in refused.stderr
