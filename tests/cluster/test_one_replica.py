"""One server with one replica, from its start to Ctrl-C. The last test stops it."""

import asyncio
import shutil
import subprocess
import time

import httpx
import openai
import psutil
import pytest

from tests.cluster.server import BIN, all_at_once, eventually, is_alive, press_ctrl_c, request, serving

LIMITS = "--max-num-seqs", 3, "--max-queued-requests", 5, "--max-num-batched-tokens", 16, "--max-loras", 4


@pytest.fixture(scope="module")
def folder(tmp_path_factory, sources):
    folder = tmp_path_factory.mktemp("adapters")
    for name, source in zip(["a", "b", "spare"], sources, strict=False):
        shutil.copytree(source, folder / name)
    (shutil.copytree(sources[0], folder / "broken") / "adapter_model.safetensors").write_bytes(b"")
    return folder


@pytest.fixture(scope="module")
def server(model, folder, sources):
    flags = "--adapter-dir", folder, "--lora-modules", f"flag={sources[3]}", "--max-model-len", 4000
    with serving(model, *flags, *LIMITS, "--kernel-backend", "cpu", "--host", "127.0.0.1") as server:
        yield server


def replica(server):
    return server.replicas()[0]


def test_start_up_ends_with_a_request_that_works(server):
    eventually(lambda: "curl" in server.log)
    command = next(line for line in server.log.splitlines() if "curl" in line)
    assert '"choices"' in subprocess.run(command, shell=True, capture_output=True, text=True).stdout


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


def test_a_weighted_sum_and_a_grammar_reach_the_shard(server, sources, expected):
    scales = [{"name": "a", "scale": 0.5}, {"name": "b", "scale": -1}]
    assert server.bits("base", adapters=scales) == expected({sources[0]: 0.5, sources[1]: -1})
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"enum": ["yes"]}}}
    reply = server.post(
        "chat/completions", model="a", messages=[{"role": "user", "content": "?"}], response_format=schema
    )
    assert reply.json()["choices"][0]["message"]["content"] == '"yes"'


def test_errors_name_their_cause_and_fail_nobody_else(server, sources, expected):
    bodies = [
        request("nobody", [1], 1),
        request("broken", [1], 1),
        request("a", [1], 4000),
        request("a", [1, 2, 3], 4),
    ]
    unknown, broken, long, fine = all_at_once(lambda body: server.post("completions", **body), bodies)
    assert unknown.status_code == 404
    assert 400 <= broken.status_code < 500 and "empty" in broken.text
    assert (long.status_code, long.json()["error"]["param"]) == (400, "max_tokens")
    assert fine.is_success


@pytest.mark.parametrize(
    "name", ["..", "../a", "/etc", "a/../..", "org/name", "s3://bucket/a", "a\0", ".", "x" * 999]
)
def test_a_request_reaches_nothing_outside_the_adapter_folder(server, name):
    assert server.post("completions", **request(name, [1], 1)).status_code == 404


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


def test_folders_are_followed(server, folder, sources, expected):
    shutil.copytree(sources[4], folder / "late")
    assert server.bits("late") == expected(sources[4])
    (folder / "late/adapter_model.safetensors").write_bytes(b"half written")
    eventually(lambda: "'late' changed" in server.log)
    assert server.bits("late") == expected(sources[4])
    shutil.copytree(sources[5], folder / "late", dirs_exist_ok=True)
    eventually(lambda: server.bits("late") == expected(sources[5]), 10)
    assert server.unload("b").is_success
    shutil.rmtree(folder / "late")
    eventually(lambda: "late" not in server.models(), 10)
    assert "b" not in server.models()  # its folder is still there, and has been seen since
    assert server.load("b", "b").is_success


def test_a_full_queue_gives_429_and_disconnects_free_it(server):
    client = httpx.Client(base_url=server.url, trust_env=False, timeout=1.5)

    def ask(_):
        try:
            with client.stream("POST", "/v1/completions", json=request("a", [1], 3999, stream=True)) as reply:
                time.sleep(1.5 * reply.is_success)
                return reply.status_code, reply.headers.get("retry-after"), reply.headers["content-type"]
        except httpx.TimeoutException:
            return "queued"

    outcomes = all_at_once(ask, range(12))
    assert outcomes.count((429, "1", "application/json")) == 4

    eventually(lambda: (r := replica(server))["running"] == r["waiting"] == r["pool"]["kv_bytes"] == 0, 5)
    assert server.bits("a")


def test_unloading_everything_frees_the_pool(server):
    for name in server.models() - {"base"}:
        assert server.unload(name).is_success
    eventually(lambda: replica(server)["pool"]["adapter_bytes"] == 0, 10)
    assert replica(server)["pool"]["bytes"] in range(31 * 2**20, 32 * 2**20 + 1)


def test_only_token_protected_ports_listen_beyond_loopback(server):
    exposed = {
        " ".join(process.cmdline()).split(":")[2].strip()
        for process in server.processes()
        for connection in process.net_connections("tcp")
        if connection.status == psutil.CONN_LISTEN and not connection.laddr.ip.endswith("127.0.0.1")
    }
    assert exposed <= {"ServeReplica", "HAProxyManager"}


def test_a_second_server_on_the_same_port_is_refused(server, model):
    command = [BIN / "lora-serve", "serve", model, "--port", str(server.port)]
    refused = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert refused.returncode == 1 and "cannot listen" in refused.stderr


def test_ctrl_c_drains_and_leaves_no_process(server, expected):
    running, processes = server.stream("base", max_tokens=1500), server.processes()
    first = next(running)
    press_ctrl_c(server)
    assert [first, *running] == expected(None, max_tokens=1500)
    assert server.process.wait(60) == 0
    assert not list(filter(is_alive, processes))
    assert "Traceback" not in server.log
