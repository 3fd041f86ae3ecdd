"""Each private name of Ray that we use, against the installed Ray. No cluster starts here."""

import inspect
import mmap
import pkgutil
import re
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
import ray
from ray import serve
from ray._private import node, services
from ray.serve._private import api as serve_api
from ray.serve._private.client import ServeControllerClient
from ray.serve._private.common import DeploymentID, ReplicaID
from ray.serve.handle import DeploymentHandle
from ray.serve.request_router import PendingRequest, RequestRouter
from ray.serve.schema import ApplicationDetails, DeploymentDetails

import lora_serve
from lora_serve.cluster import ray_compat
from lora_serve.cluster.transport.request_router import TargetRouter
from lora_serve.errors import ConfigError
from tests.asyncio_helpers import in_loop

RAY = Path(ray.__file__).parent
PRIVATE_NAME = re.compile(
    r"\bray(\.\w+)*\._[a-z]|from ray\S* import .*\b_[a-z]|ray\.serve\.context"
    r"|\b_by_reference|routing_context|SERVE_REPLICA::|RAY_[a-z]"
)


def test_no_other_module_has_a_private_name_of_ray():
    modules = Path(lora_serve.__file__).parent.rglob("*.py")
    users = {path.name for path in modules if PRIVATE_NAME.search(path.read_text())}
    assert users == {"ray_compat.py"}


@pytest.mark.parametrize(
    ("patch", "target", "caller"),
    [
        (ray_compat.without_dashboard, ray_compat.START_DASHBOARD, node.Node.start_head_processes),
        (
            ray_compat.without_autoscaler,
            ray_compat.START_AUTOSCALER,
            node.Node.start_head_processes,
        ),
        (ray_compat.without_waiting_for_proxies, ray_compat.PROXY_TIMEOUT, serve_api.serve_start),
    ],
)
def test_a_patch_replaces_what_ray_uses_and_puts_it_back(patch, target, caller):
    assert re.split("[:.]", target)[-1] in caller.__code__.co_names
    original = pkgutil.resolve_name(target)
    with patch():
        assert pkgutil.resolve_name(target) != original
    assert pkgutil.resolve_name(target) == original


def test_a_node_has_no_other_way_to_start_the_dashboard():
    call = "services.start_api_server("
    assert call in inspect.getsource(node.Node.start_api_server)
    assert inspect.getsource(node).count(call) == 1


def test_a_ray_whose_dashboard_cannot_be_stopped_is_refused(monkeypatch):
    monkeypatch.delattr(node.Node, "start_api_server")
    with pytest.raises(ConfigError, match="cloud metadata"), ray_compat.without_dashboard():
        pytest.fail("the cluster would have started")


def test_a_patch_that_only_saves_time_is_skipped_if_its_target_is_gone(monkeypatch):
    monkeypatch.delattr(node.Node, "start_monitor")
    monkeypatch.delattr(serve_api, "HTTP_PROXY_TIMEOUT")
    with ray_compat.without_autoscaler():
        assert not hasattr(node.Node, "start_monitor")
    with pytest.raises(TimeoutError), ray_compat.without_waiting_for_proxies():
        raise TimeoutError("a real one")


def test_rays_programs_have_the_names_and_the_settings_that_we_expect():
    assert Path(services.RAYLET_EXECUTABLE).name == ray_compat.RAYLET_PROCESS
    assert Path(services.GCS_SERVER_EXECUTABLE).name == ray_compat.GCS_PROCESS
    with (
        open(services.RAYLET_EXECUTABLE, "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as program,
    ):
        names = [name.removeprefix("RAY_") for name in ray_compat.QUIET_CORE_SETTINGS]
        assert [name for name in names if program.find(name.encode()) < 0] == []


def test_rays_modules_read_the_settings_that_we_give():
    readers = [
        "_private/ray_constants.py",
        "dashboard/modules/reporter/reporter_consts.py",
        "serve/_private/constants.py",
        "_private/log_monitor.py",
    ]
    source = "".join((RAY / reader).read_text() for reader in readers)
    names = ray_compat.PYTHON_SETTINGS | ray_compat.proxy_settings(Path(), [1, 2, 3])
    assert [name for name in names if f'"{name}"' not in source] == []


def test_serves_address_is_read_from_its_client(monkeypatch):
    monkeypatch.setattr(serve.context, "_connect", lambda *args, **options: None)
    assert ray_compat.serve_http_address() is None

    client = object.__new__(ServeControllerClient)
    client._http_config = serve.config.HTTPOptions(host="127.0.0.1", port=1234)
    monkeypatch.setattr(serve.context, "_connect", lambda *args, **options: client)
    assert ray_compat.serve_http_address() == ("127.0.0.1", 1234)


@pytest.fixture
def application(monkeypatch):
    """What Serve says of the caller's application, with the keys of Serve's own schema."""
    assert {"deployed_app_config", "deployments", "status"} <= set(ApplicationDetails.model_fields)
    assert {"deployment_config", "status"} <= set(DeploymentDetails.model_fields)
    details = {"deployed_app_config": {"args": {"model": "a"}}, "deployments": {}}
    client = create_autospec(ServeControllerClient, instance=True)
    client.get_serve_details.return_value = {"applications": {"app": details}}
    monkeypatch.setattr(ray, "is_initialized", lambda: True)
    monkeypatch.setattr(serve.context, "_connect", lambda *args, **options: client)
    monkeypatch.setattr(serve, "get_replica_context", lambda: SimpleNamespace(app_name="app"))
    return details


def test_an_application_that_is_being_built_is_found_by_its_args(application):
    assert ray_compat.app_being_built({"model": "a"}) == "app"
    assert ray_compat.app_being_built({"model": "b"}) is None
    application["deployments"]["Replica"] = {}
    assert ray_compat.app_being_built({"model": "a"}) is None


@pytest.mark.parametrize(
    ("autoscaling", "status", "wakes"),
    [
        ({"min_replicas": 0}, "HEALTHY", True),
        ({"min_replicas": 0}, "UPSCALING", True),
        ({"min_replicas": 0}, "UNHEALTHY", False),
        ({"min_replicas": 1}, "HEALTHY", False),
        (None, "HEALTHY", False),
    ],
)
def test_a_deployment_wakes_on_demand_if_it_may_scale_to_zero(
    application, autoscaling, status, wakes
):
    config = {"autoscaling_config": autoscaling}
    application["deployments"]["Replica"] = {"deployment_config": config, "status": status}
    assert ray_compat.wakes_on_demand("Replica") is wakes


@pytest.mark.parametrize(("status", "wakes"), [("DEPLOYING", None), ("DEPLOY_FAILED", False)])
def test_a_build_leaves_the_scaling_open_and_a_failed_one_stops_it(application, status, wakes):
    application["status"] = status
    assert ray_compat.wakes_on_demand("Replica") is wakes


def test_a_handle_can_be_told_to_call_by_reference():
    assert "_by_reference" in inspect.signature(DeploymentHandle.options).parameters


@pytest.mark.parametrize(("target", "chosen"), [("r2", ["r2"]), ("gone", ["r1", "r2"])])
@in_loop
async def test_the_router_picks_the_target_or_else_any_replica_and_has_serve_pause(target, chosen):
    deployment = DeploymentID("Replica", "app")
    replicas = [SimpleNamespace(replica_id=ReplicaID(name, deployment)) for name in ("r1", "r2")]
    request = PendingRequest(args=[target], kwargs={}, metadata=None)
    assert request.routing_context.should_backoff is False

    (choice,) = await TargetRouter.choose_replicas(None, replicas, request)
    assert [replica.replica_id.unique_id for replica in choice] == chosen
    assert request.routing_context.should_backoff
    assert "routing_context.should_backoff" in inspect.getsource(RequestRouter)


@pytest.fixture
def actor_names(monkeypatch):
    """The names of the cluster's actors, as the controller "c1" of the application "app" sees."""
    names = []
    own_id = ReplicaID("c1", DeploymentID("Controller", "app"))
    context = SimpleNamespace(app_name="app", deployment="Controller", replica_id=own_id)
    runtime = SimpleNamespace(get_actor_name=lambda: names[0])
    monkeypatch.setattr(serve, "get_replica_context", lambda: context)
    monkeypatch.setattr(ray, "get_runtime_context", lambda: runtime)

    def list_named_actors(all_namespaces=False):
        return [{"name": name, "namespace": "serve"} for name in names if all_namespaces]

    monkeypatch.setattr(ray.util, "list_named_actors", list_named_actors)
    return names


def test_replicas_are_found_by_the_names_that_serve_gives_their_actors(actor_names):
    for replica_id, deployment, app in [
        ("c1", "Controller", "app"),
        ("i1", "Ingress", "app"),
        ("i2", "Ingress", "another app"),
    ]:
        actor_names.append(ReplicaID(replica_id, DeploymentID(deployment, app)).to_full_id_str())
    assert ray_compat.list_living_replicas("Ingress") == {"i1"}
    ray_compat.require_known_actor_names()


def test_a_controller_that_cannot_find_its_own_actor_refuses_to_start(actor_names):
    actor_names.append("serve/app/Controller/c1")
    with pytest.raises(ConfigError, match="serve/app/Controller/c1"):
        ray_compat.require_known_actor_names()
