import re
import tomllib
from pathlib import Path

import pytest
import ray
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from ray.serve._private import constants as serve_settings
from ray.serve.config import AutoscalingConfig
from ray.serve.schema import ServeDeploySchema

from benchmarks.harness.kuberay.manifests import (
    CLUSTER,
    CONFIG_MAP,
    HEAD,
    ROOT,
    SERVICE,
    WORKERS,
    container_of,
    deployment_of,
    read,
    variables_of,
)
from lora_serve.cluster.control.coordinator import DRAIN_SECONDS
from lora_serve.config import ServerConfig

CONFIGS = {path.name: read(path) for path in sorted(ROOT.glob("deploy/*.yaml"))}
CONFIGS["serveConfigV2"] = yaml.safe_load(SERVICE["serveConfigV2"])


def read_all(path):
    return list(yaml.safe_load_all((ROOT / path).read_text()))


def selects(selector, group):
    """Whether a selector matches the labels that KubeRay gives a group's nodes and pods."""
    return selector.items() <= (group["labels"] | {"ray.io/serve": "true"}).items()


def settings_of(name):
    (app,) = CONFIGS[name]["applications"]
    return ServerConfig.parse(app["args"])


@pytest.mark.parametrize("name", CONFIGS)
def test_serve_accepts_the_config_and_knows_every_key(name):
    """Serve drops keys that it does not know, so a misspelt one shows only as a loss."""
    assert (
        ServeDeploySchema.model_validate(CONFIGS[name]).model_dump(exclude_unset=True)
        == CONFIGS[name]
    )
    (app,) = CONFIGS[name]["applications"]
    assert app["import_path"] == "lora_serve.cluster:build_app"
    for deployment in app.get("deployments", []):
        assert deployment["name"] in ("Ingress", "Controller", "Replica")
        if autoscaling := deployment.get("autoscaling_config"):
            assert (
                AutoscalingConfig(**autoscaling).model_dump(include=set(autoscaling)) == autoscaling
            )


@pytest.mark.parametrize("name", CONFIGS)
def test_the_args_are_ours_and_open_admin_routes_stay_on_loopback(name):
    settings, host = settings_of(name), CONFIGS[name]["http_options"]["host"]
    assert host == "127.0.0.1" or not settings.keyless_admin
    assert not settings.model_fields_set & {"api_key", "admin_key"}
    assert name == "local.yaml" or settings.kernel_backend == "triton"


def test_the_local_config_serves_the_examples():
    assert list((ROOT / settings_of("local.yaml").adapter_dir).glob("*/adapter_config.json"))


@pytest.mark.parametrize("group", [HEAD, WORKERS], ids=["head", "worker"])
def test_every_pod_has_the_keys_and_the_shared_folders(group):
    pod = group["template"]["spec"]
    container = container_of(group)
    sources = {v["name"]: v["valueFrom"] for v in container["env"] if "valueFrom" in v}
    secrets = {name for name, source in sources.items() if "optional" not in source["secretKeyRef"]}
    assert secrets == {"LORA_SERVE_API_KEY", "LORA_SERVE_ADMIN_KEY"}

    environment = variables_of(group)
    assert container["envFrom"] == [{"configMapRef": {"name": CONFIG_MAP["name"]}}]
    assert all(
        hasattr(serve_settings, name) for name in environment if name.startswith("RAY_SERVE")
    )

    claims = {claim["metadata"]["name"] for claim in read_all("k8s/storage.yaml")}
    claimed = {v["name"]: v.get("persistentVolumeClaim", {}) for v in pod["volumes"]}
    shared = {name for name, claim in claimed.items() if claim.get("claimName") in claims}
    folders = {mount["mountPath"] for mount in container["volumeMounts"] if mount["name"] in shared}
    settings = settings_of("serveConfigV2")
    assert folders == {settings.adapter_dir, settings.state_dir, environment["HF_HOME"]}

    keys_file = Path(re.search(r"# keys_file: (.+)", SERVICE["serveConfigV2"])[1])
    (secret,) = (volume["name"] for volume in pod["volumes"] if "secret" in volume)
    mount = {"name": secret, "mountPath": str(keys_file.parent), "readOnly": True}
    assert mount in container["volumeMounts"]


def test_the_workers_leave_the_number_of_replicas_to_serve():
    most = deployment_of(CONFIGS["serveConfigV2"], "Replica")["autoscaling_config"]["max_replicas"]
    gpus = container_of(WORKERS)["resources"]["limits"]["nvidia.com/gpu"]
    room = gpus // settings_of("serveConfigV2").tensor_parallel_size * WORKERS["maxReplicas"]
    assert room >= 8 * most
    assert WORKERS["minReplicas"] == 0


def test_no_stream_enters_through_a_gpu_pod():
    config = CONFIGS["serveConfigV2"]
    selectors = [
        deployment_of(config, name)["ray_actor_options"]["label_selector"]
        for name in ("Ingress", "Controller")
    ]
    for selector in (*selectors, read("k8s/service.yaml")["spec"]["selector"]):
        assert selects(selector, HEAD)
        assert not selects(selector, WORKERS)
    assert deployment_of(config, "Ingress")["num_replicas"] >= 2


@pytest.mark.parametrize("group", [HEAD, WORKERS], ids=["head", "worker"])
def test_a_deleted_pod_has_time_to_drain_and_a_budget(group):
    drain_seconds = int(variables_of(group)["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
    grace_seconds = group["template"]["spec"]["terminationGracePeriodSeconds"]
    assert DRAIN_SECONDS < drain_seconds < grace_seconds
    budgets = [budget["spec"]["selector"] for budget in read_all("k8s/disruption.yaml")]
    # The eviction API refuses a pod that two budgets select.
    assert sum(selects(budget["matchLabels"], group) for budget in budgets) == 1


def test_the_proxy_waits_for_a_reply_as_long_as_its_ingress_does():
    ingress = deployment_of(CONFIGS["serveConfigV2"], "Ingress")
    proxy_seconds = int(variables_of(HEAD)["RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S"])
    assert proxy_seconds >= ingress["graceful_shutdown_timeout_s"] >= 1800


def test_the_lock_pins_every_dependency_and_the_clusters_ray():
    lines = (ROOT / "k8s/requirements.txt").read_text().splitlines()
    assert all(re.fullmatch(r"[a-z0-9-]+==[\w.]+", line) for line in lines)
    pins = dict(line.split("==") for line in lines)
    assert pins["ray"] == CLUSTER["rayVersion"]
    assert CLUSTER["rayVersion"].split(".")[:2] == ray.__version__.split(".")[:2]

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    for needed in map(Requirement, project["dependencies"] + extras["s3"] + extras["gcs"]):
        assert pins[canonicalize_name(needed.name)] in needed.specifier, "run `make lock`"


def test_the_image_holds_the_whole_package():
    dockerfile = (ROOT / "k8s/Dockerfile").read_text()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    needed = {
        "pyproject.toml",
        "k8s/requirements.txt",
        project["project"]["readme"],
        *project["project"].get("license-files", ()),
    }
    copied = {
        name for names in re.findall(r"^COPY (.+) \S+$", dockerfile, re.M) for name in names.split()
    }
    assert copied == needed | {Path(package).parts[0] for package in packages}
    assert copied == set(
        re.findall(r"^!(.+)$", (ROOT / "k8s/Dockerfile.dockerignore").read_text(), re.M)
    )
