"""The calls of trainers and gateways that change adapters."""

from tests.api.scripted import adapter


def test_only_the_route_without_v1_replaces_in_place(scripted):
    body = {"lora_name": "poet", "lora_path": "step-2", "is_3d_lora_weight": False}
    assert scripted.http.post("/v1/load_lora_adapter", json=body).status_code == 409
    reply = scripted.http.post("/load_lora_adapter", json=body).raise_for_status()
    assert scripted.service.adapters["poet"].digest == reply.json()["digest"]
    assert scripted.service.adapters["poet"] == adapter("step-2")


def test_the_gateways_sidecar_loads_and_unloads(scripted):
    body = {"lora_name": "x", "lora_path": "x", "base_model_name": "base"}
    assert scripted.http.post("/v1/load_lora_adapter", json=body).status_code == 200
    body = {"lora_name": "x", "lora_int_id": 1}
    assert scripted.http.post("/v1/unload_lora_adapter", json=body).status_code == 200
    assert "x" not in scripted.service.adapters


def test_a_pause_stops_nobody_and_a_mode_that_would_is_refused(scripted):
    for query in ("", "?mode=keep&clear_cache=false"):
        assert scripted.http.post(f"/pause{query}").status_code == 200
        assert scripted.complete().status_code == 200
    assert scripted.http.post("/resume").status_code == 200
    for mode in ("abort", "wait", ""):
        error = scripted.http.post("/pause", params={"mode": mode}).json()["error"]
        assert (error["code"], error["param"]) == ("invalid_request", "mode")
