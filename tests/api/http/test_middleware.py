"""Request ids, the log, and requests that no route takes."""

import logging

from tests.api.serving import wait_until


def test_unknown_models_routes_and_methods(scripted):
    responses = [
        scripted.complete(model="nobody", stream=True),
        scripted.http.get("/v1/models/nobody"),
        scripted.http.get("/v1/embeddings"),
        scripted.http.get("/v1/completions"),
    ]
    assert [(r.status_code, r.json()["error"]["code"]) for r in responses] == [
        (404, "model_not_found"),
        (404, "model_not_found"),
        (404, "unknown_route"),
        (405, "method_not_allowed"),
    ]


def test_request_ids_are_in_replies_and_logs_but_prompts_and_keys_are_not(scripted, caplog):
    caplog.set_level(logging.DEBUG, "lora_serve")
    prompt = "my diagnosis"
    key = "my-key"
    body = {"model": "base", "prompt": prompt}
    headers = {"Authorization": f"Bearer {key}"}
    named = scripted.http.post(
        "/v1/completions", json=body, headers=headers | {"X-Request-Id": "trace-1"}
    )
    assert named.json()["id"] == "cmpl-trace-1"
    assert "x-request-id" not in named.headers, "Serve adds it, and a client would see it twice"

    scripted.service.misbehave(0, KeyError(prompt))
    failed = scripted.http.post(
        "/v1/completions", json=body, headers=headers | {"X-Request-Id": "a b\t" + "c" * 200}
    )
    request_id = "a%20b%09" + "c" * 120
    assert failed.status_code == 500 and request_id in failed.text
    assert "x-request-id" not in failed.headers
    assert len(scripted.http.get("/v1/models").headers["x-request-id"]) == 32
    scripted.http.get("/x%0Aforged")
    wait_until(lambda: "'/x\\nforged' 404" in caplog.text)
    assert "trace-1 POST '/v1/completions' 200" in caplog.text
    assert f"{request_id} raised KeyError" in caplog.text
    assert prompt not in caplog.text + failed.text
    assert key not in caplog.text


def test_the_engines_request_ids_are_distinct_and_begin_with_the_clients(scripted):
    body = {"model": "base", "prompt": ["a", "b"], "n": 2}
    for _ in range(2):
        scripted.http.post("/v1/completions", json=body, headers={"X-Request-Id": "trace-1"})
    ids = {request.id for request in scripted.service.requests}
    assert len(ids) == 8
    assert all(request_id.startswith("trace-1-") for request_id in ids)
