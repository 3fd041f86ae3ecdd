"""The manifests against a real API server. With no operator or kubelet, no pod starts."""

import json
import os
import secrets
import shutil
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

from lora_serve.cluster.launch.embedded import free_ports

MANIFESTS = Path(__file__).parents[2] / "k8s"
CRDS = os.environ.get("LORA_SERVE_TEST_KUBERAY")
CHECK = (
    "create",
    "--dry-run=server",
    "--validate=strict",
    "--warnings-as-errors",
    "-o",
    "name",
    "-f",
    "-",
)

pytestmark = pytest.mark.skipif(
    not CRDS, reason="LORA_SERVE_TEST_KUBERAY names no folder of KubeRay's CRDs"
)


@contextmanager
def running(folder, program, **options):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    with (folder / f"{program}.log").open("w") as log:
        process = subprocess.Popen([program, *flags], stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


class Kubectl:
    """Knows of the test's server alone, whatever cluster the user has configured."""

    def __init__(self, folder, port, token):
        self.folder = folder
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [
                {
                    "name": "test",
                    "cluster": {
                        "server": f"https://127.0.0.1:{port}",
                        "certificate-authority": "apiserver.crt",
                    },
                }
            ],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (folder / "kubeconfig").write_text(json.dumps(config))

    def attempt(self, *arguments, given=None):
        own = [f"--kubeconfig={self.folder / 'kubeconfig'}", f"--cache-dir={self.folder / 'cache'}"]
        return subprocess.run(
            ["kubectl", *own, *arguments], input=given, capture_output=True, text=True
        )

    def __call__(self, *arguments, given=None):
        result = self.attempt(*arguments, given=given)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def wait_for(self, server, resource):
        deadline = time.monotonic() + 120
        while self.attempt("get", resource).returncode:
            if server.poll() is not None or time.monotonic() > deadline:
                pytest.fail((self.folder / "kube-apiserver.log").read_text()[-2000:])
            time.sleep(0.5)


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    missing = [
        name for name in ("etcd", "kube-apiserver", "kubectl", "openssl") if not shutil.which(name)
    ]
    assert not missing, f"LORA_SERVE_TEST_KUBERAY is set, but PATH lacks {missing}"
    folder, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex()
    (folder / "tokens.csv").write_text(f"{token},test,test,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "accounts.key", "2048"], check=True)
    port, *etcd_ports = free_ports(3)
    clients, peers = (f"http://127.0.0.1:{etcd_port}" for etcd_port in etcd_ports)
    with (
        running(
            folder,
            "etcd",
            data_dir=folder / "etcd",
            listen_client_urls=clients,
            advertise_client_urls=clients,
            listen_peer_urls=peers,
            initial_advertise_peer_urls=peers,
            initial_cluster=f"default={peers}",
        ),
        running(
            folder,
            "kube-apiserver",
            etcd_servers=clients,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=port,
            endpoint_reconciler_type="none",
            cert_dir=folder,
            token_auth_file=folder / "tokens.csv",
            service_account_issuer=f"https://127.0.0.1:{port}",
            service_account_key_file=folder / "accounts.key",
            service_account_signing_key_file=folder / "accounts.key",
            service_cluster_ip_range="10.0.0.0/24",
            # This plugin wants an account that a controller would make.
            disable_admission_plugins="ServiceAccount",
        ) as server,
    ):
        client = Kubectl(folder, port, token)
        client.wait_for(server, "--raw=/readyz")
        client.wait_for(server, "namespace/default")
        client("apply", "--server-side", "-f", Path(CRDS) / "ray.io_rayservices.yaml")
        client.wait_for(server, "rayservices")
        yield client


@pytest.fixture(scope="module")
def manifests(kubectl):
    return kubectl("kustomize", MANIFESTS)


def test_the_api_server_accepts_every_manifest(kubectl, manifests):
    kinds = {line.split("/")[0] for line in kubectl(*CHECK, given=manifests).split()}
    assert kinds == {
        "configmap",
        "persistentvolumeclaim",
        "poddisruptionbudget.policy",
        "rayservice.ray.io",
        "service",
    }


def test_it_would_refuse_a_misspelt_field(kubectl, manifests):
    result = kubectl.attempt(*CHECK, given=manifests.replace("maxReplicas", "mostReplicas"))
    assert result.returncode and "mostReplicas" in result.stderr


def test_the_pod_templates_make_valid_pods(kubectl, manifests):
    """A CRD checks only a template's shape: not that its mounts have volumes, for one."""
    (service,) = (
        document for document in yaml.safe_load_all(manifests) if document["kind"] == "RayService"
    )
    cluster = service["spec"]["rayClusterConfig"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = group["template"] | {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}}
        assert kubectl(*CHECK, given=json.dumps(pod)).strip() == "pod/ray"
        del pod["spec"]["volumes"]
        assert "volumeMounts" in kubectl.attempt(*CHECK, given=json.dumps(pod)).stderr
