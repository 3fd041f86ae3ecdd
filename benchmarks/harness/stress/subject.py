"""What the soak runs: a hybrid model in 4 bits, for two tenants, on the manifests' cluster."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from ..inputs import AdapterSet, all_linear_adapters
from ..kuberay.cluster import ADMIN_KEY, RayService, ray_service, wait_for
from ..random_models import SHAPES, random_model

BASE = "base"
NUM_REPLICAS = 2
HUNG_SECONDS = 300
"""As long as the server lets a request wait for a replica."""
KEYS = {"acme": "the key of acme", "globex": "the key of globex"}
ADAPTERS = [f"{tenant}-{number}" for tenant in KEYS for number in range(3)]

_SMALL_HYBRID = SHAPES["qwen3.5-0.8b"] | {
    "vocab_size": 49152,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 8,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    # With the default, a greedy reply repeats one token whatever came before.
    "initializer_range": 0.1,
}


class Subject(NamedTuple):
    """The service, its folders, and a client with the admin key."""

    service: RayService
    adapter_dir: Path
    state_dir: Path
    keys_file: Path
    http: httpx.Client

    @property
    def url(self) -> str:
        return str(self.http.base_url)

    def post(self, path: str, body: dict[str, Any], key: str = ADMIN_KEY) -> httpx.Response:
        return self.http.post(path, json=body, headers=bearer(key))

    def wait_for_replicas(self) -> None:
        """Wait until Serve is content, and the controller routes to the replicas that Serve has."""

        def are_all_serving() -> bool:
            running = self.service.replica_ids("Replica", "RUNNING")
            reply = self.http.get("/v1/placement")
            routed = {each["id"] for each in reply.json()["replicas"]} if reply.is_success else None
            return len(running) == NUM_REPLICAS and routed == running

        self.service.wait_until_running()
        wait_for(are_all_serving)


def bearer(key: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"}


def standard_set() -> AdapterSet:
    """Return the model's adapters, which also name the model and its linears."""
    return all_linear_adapters(str(random_model("small-hybrid", _SMALL_HYBRID)), len(ADAPTERS))


@contextmanager
def running_subject(folder: Path, logs: Path) -> Iterator[Subject]:
    """Write the adapters and the keys file into `folder`, and serve them."""
    adapters = standard_set()
    adapter_dir = folder / "adapters"
    for source, name in zip(adapters.names, ADAPTERS, strict=True):
        shutil.copytree(adapters.folder / source, adapter_dir / name)
    keys_file = folder / "keys.yaml"
    keys_file.write_text(json.dumps({"tenants": [_tenant("acme", 1), _tenant("globex", 2)]}))
    state_dir = folder / "volume/state"
    args = {
        "model": adapters.model,
        "served_model_name": BASE,
        "quantization": "int4",
        "max_model_len": 512,
        "max_loras": 3,
        "pool_memory": "64MiB",
        "adapter_dir": str(adapter_dir),
        "state_dir": str(state_dir),
        "keys_file": str(keys_file),
    }
    with ray_service(args, logs) as service:
        service.autoscaling |= {
            "min_replicas": NUM_REPLICAS,
            "max_replicas": NUM_REPLICAS,
            "downscale_delay_s": 10,
            "look_back_period_s": 12,
        }
        service.submit()
        for _ in range(NUM_REPLICAS):
            service.add_worker_when_needed()
        with httpx.Client(
            base_url=f"http://127.0.0.1:{service.head.port}",
            headers=bearer(ADMIN_KEY),
            timeout=HUNG_SECONDS,
            limits=httpx.Limits(max_keepalive_connections=0),
            trust_env=False,
        ) as http:
            subject = Subject(service, adapter_dir, state_dir, keys_file, http)
            subject.wait_for_replicas()
            yield subject


def _tenant(name: str, weight: int) -> dict[str, Any]:
    return {
        "name": name,
        "key_sha256": hashlib.sha256(KEYS[name].encode()).hexdigest(),
        "models": [f"{name}-*"],
        "can_push": True,
        "weight": weight,
    }
