"""Which key opens which route."""

import pytest

from tests.api.scripted import ScriptedService
from tests.api.serving import serving

ADMIN_ROUTES = {
    "/v1/load_lora_adapter": {"lora_name": "new", "lora_path": "p", "load_inplace": True},
    "/v1/pin_lora_adapter": {"lora_name": "new"},
    "/v1/unload_lora_adapter": {"lora_name": "new"},
    "/v1/placement": None,
    "/v1/traffic": None,
}
OPEN_ROUTES = {("get", "/health"), ("get", "/metrics")}


def admin_statuses(server, headers):
    return {
        server.http.request("POST" if body else "GET", path, json=body, headers=headers).status_code
        for path, body in ADMIN_ROUTES.items()
    }


@pytest.mark.parametrize(
    ("settings", "client", "admin"),
    [
        ({"keyless_admin": True}, [200, 200, 200], [200, 200, 200]),
        ({}, [200, 200, 200], [403, 403, 403]),
        ({"api_key": "api"}, [401, 200, 401], [403, 403, 403]),
        ({"api_key": "api", "keyless_admin": True}, [401, 200, 401], [401, 200, 401]),
        ({"admin_key": "admin", "keyless_admin": True}, [200, 200, 200], [401, 401, 200]),
        ({"api_key": "api\n", "admin_key": "admin"}, [401, 200, 200], [401, 401, 200]),
    ],
)
@pytest.mark.parametrize(
    "offers",
    [
        [{}, {"Authorization": "Bearer api"}, {"Authorization": "bearer admin"}],
        [{"X-Api-Key": ""}, {"X-Api-Key": "api"}, {"X-Api-Key": "admin"}],
    ],
)
def test_the_key_rule(tokenizer, settings, client, admin, offers):
    """The lists are the statuses with no key, the API key and the admin key."""
    with serving(
        ScriptedService(tokenizer), tokenizer, **{"keyless_admin": False} | settings
    ) as server:
        assert [
            server.http.get("/v1/models", headers=offer).status_code for offer in offers
        ] == client
        assert [admin_statuses(server, offer) for offer in offers] == [{status} for status in admin]


def test_every_route_but_health_and_metrics_needs_a_key(tokenizer):
    with serving(ScriptedService(tokenizer), tokenizer, api_key="api", admin_key="admin") as server:
        paths = server.http.get("/openapi.json").json()["paths"]
        routes = {(method, path) for path in paths for method in paths[path]}
        for offer in (b"Bearer ap", b"Bearer apii", b"Basic api", b"Bearer", b"Bearer \xe9"):
            statuses = {
                r: server.http.request(*r, headers={"Authorization": offer}).status_code
                for r in routes
            }
            assert {route for route, status in statuses.items() if status != 401} == OPEN_ROUTES


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:8000", "Origin": "http://localhost:3000"}, 403),
        ({"Host": "rebound.example:8000", "Origin": "http://rebound.example:8000"}, 403),
        ({"Host": "127.0.0.1.rebound.example"}, 403),
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "lora-serve.models.svc.cluster.local"}, 200),
    ],
)
def test_keyless_admin_routes_refuse_other_sites(scripted, headers, status):
    assert admin_statuses(scripted, headers) == {status}
