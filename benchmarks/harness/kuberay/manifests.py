"""What the files of k8s/ say."""

from pathlib import Path
from typing import Any

import yaml

Fields = dict[str, Any]

ROOT = Path(__file__).parents[3]


def read(path: str | Path) -> Fields:
    return yaml.safe_load((ROOT / path).read_text())


SERVICE = read("k8s/rayservice.yaml")["spec"]
CLUSTER = SERVICE["rayClusterConfig"]
HEAD = CLUSTER["headGroupSpec"]
(WORKERS,) = CLUSTER["workerGroupSpecs"]
(CONFIG_MAP,) = read("k8s/kustomization.yaml")["configMapGenerator"]


def container_of(group: Fields) -> Fields:
    (container,) = group["template"]["spec"]["containers"]
    return container


def variables_of(group: Fields) -> dict[str, str]:
    """Return a pod's environment, without what comes from Secrets."""
    shared = dict(pair.split("=") for pair in CONFIG_MAP["literals"])
    own = container_of(group)["env"]
    return shared | {variable["name"]: variable["value"] for variable in own if "value" in variable}


def deployment_of(serve_config: Fields, name: str) -> Fields:
    (app,) = serve_config["applications"]
    (deployment,) = (each for each in app["deployments"] if each["name"] == name)
    return deployment
