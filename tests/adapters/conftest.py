import os
import uuid
from functools import cache

import pytest

from lora_serve.adapters.storage import files
from tests.adapters import remotes
from tests.adapters.zoo import Model


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    """`zoo(family, **config_overrides)` is a `Model`."""
    return cache(
        lambda family, **overrides: Model(tmp_path_factory.mktemp(family), family, **overrides)
    )


@pytest.fixture(scope="session")
def llama(zoo):
    return zoo("llama")


@pytest.fixture(autouse=True)
def no_settling(monkeypatch):
    """These tests finish writing a folder before they read it."""
    monkeypatch.setattr(files, "_SETTLE_SECONDS", 0)


@pytest.fixture(scope="session")
def s3_endpoint():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def bucket(s3_endpoint, monkeypatch):
    """The URL of a new bucket on the local server."""
    import s3fs

    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    settings = {"ENDPOINT_URL": s3_endpoint, "ACCESS_KEY_ID": "dummy", "SECRET_ACCESS_KEY": "dummy"}
    settings |= {"EC2_METADATA_DISABLED": "true", "DEFAULT_REGION": "us-east-1"}
    settings |= {"CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull}
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    s3fs.S3FileSystem.clear_instance_cache()
    s3fs.S3FileSystem().mkdir(name := uuid.uuid4().hex)
    yield f"s3://{name}"
    s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture
def gcs(monkeypatch):
    """A local server with one bucket, `adapters`, which the real client asks without a key."""
    import fsspec.config
    from gcsfs.core import GCSFileSystem

    # The default subclass also asks about each bucket over gRPC, which this server does not speak.
    fsspec.register_implementation("gs", GCSFileSystem, clobber=True)
    with remotes.serving(remotes.CloudStorage) as server:
        server.objects = {}
        server.status = None
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        for protocol in GCSFileSystem.protocol:
            monkeypatch.setitem(fsspec.config.conf, protocol, {"token": "anon", "project": "test"})
        monkeypatch.setattr("gcsfs.retry.is_retriable", lambda error: False)
        yield server
    GCSFileSystem.clear_instance_cache()
