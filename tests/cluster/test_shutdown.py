"""How a server ends. Each test has its own."""

import time
from contextlib import suppress

import httpx
import openai
import pytest

from tests.cluster.server import eventually, is_alive, press_ctrl_c, refused_start, serving


def test_ctrl_c_drains_with_503_and_leaves_no_process(model, expected, tmp_path):
    with serving(model, "--state-dir", tmp_path) as server:
        processes = server.processes()
        (worker,) = server.actors("WorkerActor")
        running = server.stream("base", max_tokens=1500)
        first = next(running)
        worker.suspend()  # so that the stream outlasts the checks
        press_ctrl_c(server)

        eventually(lambda: server.http.get("/health").status_code == 503, 8)
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        with pytest.raises(openai.InternalServerError) as refusal:
            client.completions.create(model="base", prompt="hi")
        worker.resume()
        assert (refusal.value.status_code, refusal.value.code) == (503, "unavailable")
        assert refusal.value.response.headers["retry-after"] == "1"
        assert [first, *running] == expected(None, max_tokens=1500)

        statuses = set()
        while server.process.poll() is None:
            with suppress(httpx.TransportError):
                statuses.add(server.http.get("/health").status_code)
            time.sleep(0.05)
        assert statuses <= {503}
        assert server.process.returncode == 0
        assert not list(filter(is_alive, processes))
        assert "Traceback" not in server.log
        assert not (tmp_path / "heartbeat").exists()


@pytest.mark.parametrize(
    "victim", ["raylet", pytest.param("gcs_server", marks=pytest.mark.exhaustive)]
)
def test_a_launcher_whose_cluster_has_died_exits_with_1(model, victim):
    with serving(model) as server:
        server.process_named(victim).kill()
        assert server.process.wait(30) == 1
        assert f"{victim} has died" in server.log
        eventually(lambda: not server.processes(), 10)


def test_a_pool_beyond_the_machines_memory_is_refused_before_ray_starts(model):
    log = refused_start(model, "--pool-memory", "90TiB", "--kernel-backend", "cpu")
    assert "--pool-memory is 92160.0 GiB, but this machine has" in log.splitlines()[-1]
    assert "Starting Ray" not in log
    assert "Traceback" not in log
