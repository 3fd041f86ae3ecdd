"""What /metrics reports."""

import pickle
import time
from unittest.mock import AsyncMock

import pytest
from prometheus_client.parser import text_string_to_metric_families

from lora_serve.api.ops import scrape as scrape_route
from lora_serve.errors import UnavailableError
from lora_serve.serving.metering.request_metrics import RequestMetrics
from tests.api.scripted import ScriptedService, adapter
from tests.api.serving import serving


@pytest.fixture(autouse=True)
def fresh_status(monkeypatch):
    monkeypatch.setattr(scrape_route, "MAX_STATUS_AGE_SECONDS", 0)


def scrape(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_metrics_add_up_ingresses_and_replicas(scripted):
    awkward = 'a"b\\c\nd'
    scripted.service.adapters[awkward] = adapter(awkward)
    scripted.complete(model=awkward, n=2, max_tokens=3)
    scripted.complete(model="nobody")
    other = RequestMetrics()
    counted = other.count_request(awkward)
    counted.num_generated_tokens += 10
    counted.first_token.observe(1000)
    scripted.service.other_ingresses = (pickle.loads(pickle.dumps(other)),)

    metrics = scrape(scripted)
    assert metrics["lora_serve_requests_total", awkward] == 3
    assert metrics["lora_serve_generated_tokens_total", awkward] == 16
    assert metrics["lora_serve_http_replies_total", "404"] == 1
    assert not any("nobody" in key for key in metrics)
    assert metrics["lora_serve_time_to_first_token_seconds_bucket", "300.0", awkward] == 2
    assert metrics["lora_serve_time_to_first_token_seconds_count", awkward] == 3
    assert metrics["lora_serve_time_per_token_seconds_count", awkward] == 2
    assert metrics["lora_serve_adapter_loads_total", "replica-1"] == 4
    assert metrics[("lora_serve_table_version",)] == 7
    assert scrape(scripted)["lora_serve_requests_total", awkward] == 3


def test_the_gateway_gauges(scripted):
    metrics = scrape(scripted)
    for engine in "01":
        assert metrics["vllm:num_requests_waiting", engine, "base"] == 2
        assert metrics["vllm:num_requests_running", engine, "base"] == 3
        assert metrics["vllm:kv_cache_usage_perc", engine, "base"] == 0.25
        assert metrics["vllm:num_preemptions_total", engine, "base"] == 0
        assert metrics["vllm:cache_config_info", "16", engine, "8192", "512"] == 1
    assert metrics["vllm:lora_requests_info", "3", "org/clerk,poet", ""] == pytest.approx(
        time.time(), abs=60
    )


def test_scrapes_in_quick_succession_share_one_call_to_the_controller(tokenizer, monkeypatch):
    monkeypatch.setattr(scrape_route, "MAX_STATUS_AGE_SECONDS", 3600)
    service = ScriptedService(tokenizer)
    service.status = AsyncMock(wraps=service.status)
    with serving(service, tokenizer) as server:
        for count in (1, 2, 3):
            server.complete()
            assert scrape(server)["lora_serve_requests_total", "base"] == count
    assert service.status.await_count == 1


def test_an_outage_of_the_controller_leaves_the_ingresses_counts(scripted, monkeypatch):
    async def fail():
        raise UnavailableError("the controller is restarting")

    other = RequestMetrics()
    other.count_request("org/clerk")
    scripted.service.other_ingresses = (other,)
    scripted.complete(model="org/clerk")
    before = scrape(scripted)
    monkeypatch.setattr(scripted.service, "status", fail)
    during = scrape(scripted)
    assert (before["lora_serve_controller_up",], during["lora_serve_controller_up",]) == (1, 0)
    assert during["lora_serve_requests_total", "org/clerk"] == 2
    assert ("lora_serve_replicas",) not in during
