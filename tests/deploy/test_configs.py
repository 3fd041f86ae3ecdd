import re
import tomllib
from pathlib import Path

import pytest
import ray
import yaml
from ray.serve._private import constants as serve_settings
from ray.serve.config import AutoscalingConfig
from ray.serve.schema import ServeDeploySchema

from lora_serve.config import ServerConfig

ROOT = Path(__file__).parents[2]


def read(path):
    return yaml.safe_load((ROOT / path).read_text())


SERVICE = read("k8s/rayservice.yaml")["spec"]
CLUSTER = SERVICE["rayClusterConfig"]
(WORKERS,) = CLUSTER["workerGroupSpecs"]
CONFIGS = {path.name: read(path) for path in sorted(ROOT.glob("deploy/*.yaml"))}
CONFIGS["serveConfigV2"] = yaml.safe_load(SERVICE["serveConfigV2"])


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
        assert deployment["name"] in ("Ingress", "Replica")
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


@pytest.mark.parametrize("group", [CLUSTER["headGroupSpec"], WORKERS], ids=["head", "worker"])
def test_every_pod_has_the_keys_and_the_shared_folders(group):
    pod = group["template"]["spec"]
    (container,) = pod["containers"]
    secrets = {
        v["name"] for v in container["env"] if "optional" not in v["valueFrom"]["secretKeyRef"]
    }
    assert secrets == {"LORA_SERVE_API_KEY", "LORA_SERVE_ADMIN_KEY"}

    (generated,) = read("k8s/kustomization.yaml")["configMapGenerator"]
    environment = dict(pair.split("=") for pair in generated["literals"])
    assert container["envFrom"] == [{"configMapRef": {"name": generated["name"]}}]
    assert all(
        hasattr(serve_settings, name) for name in environment if name.startswith("RAY_SERVE")
    )

    claims = {
        c["metadata"]["name"] for c in yaml.safe_load_all((ROOT / "k8s/storage.yaml").read_text())
    }
    claimed = {v["name"]: v.get("persistentVolumeClaim", {}) for v in pod["volumes"]}
    shared = {name for name, claim in claimed.items() if claim.get("claimName") in claims}
    folders = {mount["mountPath"] for mount in container["volumeMounts"] if mount["name"] in shared}
    settings = settings_of("serveConfigV2")
    assert folders == {settings.adapter_dir, settings.state_dir, environment["HF_HOME"]}

    keys_file = Path(re.search(r"# keys_file: (.+)", SERVICE["serveConfigV2"])[1])
    (secret,) = (volume["name"] for volume in pod["volumes"] if "secret" in volume)
    mount = {"name": secret, "mountPath": str(keys_file.parent), "readOnly": True}
    assert mount in container["volumeMounts"]


def test_the_workers_have_room_for_the_most_replicas():
    (app,) = CONFIGS["serveConfigV2"]["applications"]
    (most,) = (
        d["autoscaling_config"]["max_replicas"]
        for d in app["deployments"]
        if d["name"] == "Replica"
    )
    gpus = WORKERS["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
    assert (
        gpus // settings_of("serveConfigV2").tensor_parallel_size * WORKERS["maxReplicas"] >= most
    )


def test_the_image_holds_the_whole_package_and_the_clusters_ray():
    dockerfile = (ROOT / "k8s/Dockerfile").read_text()
    assert f"ray[serve]=={CLUSTER['rayVersion']}" in dockerfile
    assert CLUSTER["rayVersion"].split(".")[:2] == ray.__version__.split(".")[:2]

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    needed = {
        "pyproject.toml",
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
