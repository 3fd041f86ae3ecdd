"""State in object storage, keys, and a restart after everything was killed."""

import shutil

import boto3
import pytest
from moto.server import ThreadedMotoServer

from tests.api.registry_service import push
from tests.cluster.server import eventually, free_port, refused_start, request, serving


@pytest.fixture
def s3():
    """A client of a local S3 with the bucket "team", and the environment that leads to it."""
    port = free_port()
    server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
    server.start()
    url = f"http://127.0.0.1:{port}"
    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
    client = boto3.client("s3", endpoint_url=url, region_name="us-east-1", **keys)
    client.create_bucket(Bucket="team")
    env = {name.upper(): key for name, key in keys.items()}
    yield client, env | {"AWS_ENDPOINT_URL": url}
    server.stop()


def stored(client):
    listing = client.list_objects_v2(Bucket="team", Prefix="state/adapters/")
    return [item for item in listing["Contents"] if item["Key"].endswith(".safetensors")]


def test_acknowledged_changes_survive_a_second_server_and_kill_9(
    model, sources, expected, s3, tmp_path
):
    client, env = s3
    for file in sources[0].iterdir():
        client.upload_file(str(file), "team", f"trained/{file.name}")
    for name, source in zip(["unloaded", "copied", "old"], sources[1:], strict=False):
        shutil.copytree(source, tmp_path / name)
    flags = "--state-dir", "s3://team/state", "--adapter-dir", tmp_path, "--api-key", "user-key"
    options = {
        "env": env | {"LORA_SERVE_ADMIN_KEY": "admin-key"},
        "key": "admin-key",
        "port": free_port(),
    }

    with serving(model, *flags, **options) as server:
        as_user = {"headers": {"Authorization": "Bearer user-key"}}
        assert server.http.get("/v1/placement", **as_user).status_code == 401
        assert server.http.get("/v1/models", **as_user).is_success
        as_stranger = {"headers": {"Authorization": "Bearer no"}}
        assert server.http.get("/v1/models", **as_stranger).status_code == 401
        assert server.load("remote", "s3://team/trained", pinned=True).is_success
        assert server.load("local", "old").is_success
        assert server.load("local", "copied", load_inplace=True).is_success
        assert server.unload("unloaded").is_success
        assert push(server.http, "pushed", sources[4]).is_success
        assert server.http.put("/v1/adapters/bad", files={"config.json": b"{"}).status_code == 400
        assert not client.list_objects_v2(Bucket="team", Prefix="state/uploads")["KeyCount"]
        assert "-key" not in server.log

        log = refused_start(model, *flags, "--pool-memory", "32MiB", env=env)
        assert "s3://team/state is in use by another server" in log.splitlines()[-1]
        assert server.post("pin_lora_adapter", lora_name="remote").is_success
    # Leaving the block killed every process.
    client.delete_object(Bucket="team", Key="trained/adapter_model.safetensors")
    shutil.rmtree(tmp_path / "copied")

    with serving(model, *flags, **options) as server:
        assert server.models() == {"base", "remote", "local", "old", "pushed"}
        assert server.replicas()[0]["resident"] == ["remote"]
        assert server.bits("remote") == expected(sources[0])
        assert server.bits("local") == expected(sources[2])
        assert server.bits("pushed") == expected(sources[4])
        assert server.post("completions", **request("unloaded", [1], 1)).status_code == 404
        assert len(stored(client)) == 4  # with the version that "local" had before
        assert server.unload("local").is_success
        eventually(lambda: len(stored(client)) == 2)

        server.process.kill()  # the launcher alone: the rest must follow it
        eventually(
            lambda: not any("haproxy" in process.name() for process in server.processes()), 20
        )
