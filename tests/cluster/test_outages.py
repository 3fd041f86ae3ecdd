"""Which failures of a start are waited out, and for how long, on a clock that the test moves."""

import errno
from pathlib import Path
from types import SimpleNamespace

import pytest

from lora_serve.adapters.storage.filesystem import Storage
from lora_serve.checkpoint.files import read_json
from lora_serve.cluster import outages
from lora_serve.cluster.outages import OUTAGE_SECONDS, wait_out_outage
from lora_serve.errors import ConfigError, UnavailableError
from lora_serve.registry.sources.flags import flag_error
from tests.asyncio_helpers import in_loop


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0)

    async def sleep(seconds):
        clock.now += seconds

    monkeypatch.setattr(outages, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(outages, "asyncio", SimpleNamespace(sleep=sleep))
    return clock


def failing_until(seconds, clock, error):
    async def step():
        if clock.now < seconds:
            raise error
        return "started"

    return step


@pytest.mark.parametrize(
    "error",
    [
        UnavailableError("the store is away"),
        OSError(errno.ESTALE, "Stale file handle"),
        flag_error("a", UnavailableError("the Hub is away")),
    ],
)
@in_loop
async def test_an_outage_of_a_minute_is_waited_out(clock, error):
    assert await wait_out_outage(failing_until(60, clock, error), OUTAGE_SECONDS) == "started"
    assert clock.now <= 60 + outages.LONGEST_PAUSE_SECONDS


@pytest.mark.parametrize(
    ("error", "patience_seconds"),
    [
        (ConfigError("no such model"), OUTAGE_SECONDS),
        (FileNotFoundError(errno.ENOENT, "No such file"), OUTAGE_SECONDS),
        (UnavailableError("the store is away"), 0),
    ],
)
@in_loop
async def test_a_mistake_is_reported_at_once_and_so_is_an_outage_to_a_launcher(
    clock, error, patience_seconds
):
    with pytest.raises(type(error)):
        await wait_out_outage(failing_until(60, clock, error), patience_seconds)
    assert clock.now == 0


@in_loop
async def test_the_patience_counts_from_the_first_failure_and_ends(clock, tmp_path):
    (tmp_path / "volume").touch()

    async def download_and_store():
        clock.now = max(clock.now, 3600)
        Storage(str(tmp_path / "volume/state")).write("epoch", b"1")

    with pytest.raises(UnavailableError, match="cannot write"):
        await wait_out_outage(download_and_store, OUTAGE_SECONDS)
    assert 0 <= clock.now - 3600 - OUTAGE_SECONDS <= outages.LONGEST_PAUSE_SECONDS


@in_loop
async def test_a_model_on_a_network_filesystem_is_waited_for(clock, monkeypatch):
    def read_bytes(path):
        if clock.now < 60:
            raise OSError(errno.EIO, "Input/output error")
        return b"{}"

    async def read_config():
        return read_json(Path("config.json"))

    monkeypatch.setattr(Path, "read_bytes", read_bytes)
    assert await wait_out_outage(read_config, OUTAGE_SECONDS) == {}
