"""A coordinator with a real state directory, polled by real clients, but with no Ray or tensors."""

import asyncio
import hashlib
from contextlib import asynccontextmanager, closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from lora_serve.checkpoint.fingerprint import Fingerprint
from lora_serve.cluster.background import stop_background
from lora_serve.cluster.control import coordinator
from lora_serve.cluster.control.coordinator import Coordinator
from lora_serve.cluster.control.members import Members
from lora_serve.cluster.transport import controller_client
from lora_serve.cluster.transport.connection import listen
from lora_serve.cluster.transport.controller_client import ControllerClient
from lora_serve.cluster.transport.messages import Poll
from lora_serve.cluster.transport.peer import PeerLostError
from lora_serve.config import ServerConfig
from lora_serve.errors import RequestError, UnavailableError
from lora_serve.identity import AdapterInfo
from lora_serve.registry.records import RegistryFile
from lora_serve.registry.sources.ingest import AdapterIngest
from lora_serve.registry.state import RegistryState
from lora_serve.serving.service import WeightedModel
from tests.asyncio_helpers import in_loop, until
from tests.cluster.without_ray import MODEL_ID, LocalPeer, ingress_report, replica_report

SPEC = SimpleNamespace(family="llama", num_layers=1, hidden_size=8, vocab_size=3)


@pytest.fixture(autouse=True)
def quick_rounds(monkeypatch):
    monkeypatch.setattr(coordinator, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(coordinator, "SILENT_SECONDS", 0.2)
    monkeypatch.setattr(coordinator, "COLLECT_SECONDS", 0.02)


class Validator:
    """Stores an empty file for any source, as an adapter of 200 parameters."""

    def __init__(self, store):
        self.store = store
        self.rooms = []

    async def add(self, source, room):
        self.rooms.append(room)
        digest = hashlib.sha256(Path(source).name.encode()).hexdigest()
        self.store.mkdir(exist_ok=True)
        (self.store / f"{digest}.safetensors").touch()
        return AdapterInfo(digest, num_parameters=200, vocab_size=SPEC.vocab_size)

    async def fingerprint_base(self, known):
        return Fingerprint(weights="", tokenizer="", end_tokens=(), stamp="")

    def stored(self):
        return {path.stem for path in self.store.glob("*.safetensors")}


class Member:
    """An ingress or a replica, which polls with its `report` except while it is paused."""

    def __init__(self, client, report):
        self.client = client
        self.report = report
        self.response = None
        self.resume()

    def resume(self):
        self.polling = asyncio.create_task(self._poll())

    async def pause(self):
        self.polling.cancel()
        await asyncio.wait([self.polling])

    async def _poll(self):
        while True:
            self.response = await self.client.sync(self.report)


class Cluster:
    """A controller that can be restarted, and its members. `living_*` is what Ray would list."""

    def __init__(self, folder):
        self.living_ingresses = set()
        self.living_replicas = set()
        self.validator = Validator(folder / "state/adapters")
        self.peer = LocalPeer(address=self._address)
        self._state_dir = str(folder / "state")
        (folder / "sources").mkdir()
        self._config = ServerConfig(model="base", adapter_dir=str(folder / "sources"))
        self._connections = []

    async def start_controller(self):
        file = RegistryFile(self._state_dir, SPEC, "app")
        self.coordinator = Coordinator(
            config=self._config,
            state=RegistryState(file, await file.open(self.validator.fingerprint_base)),
            ownership=file.ownership,
            ingest=AdapterIngest(self._state_dir, self.validator),
            ingresses=Members(self.living_ingresses.copy),
            replicas=Members(self.living_replicas.copy),
        )
        await self.coordinator.start("run")
        self._listener, self.address = await listen("127.0.0.1", MODEL_ID, Poll, self._answer)

    def close(self):
        """End the controller."""
        self.address = None
        stop_background()
        self._listener.close()
        for connection in self._connections:
            connection.close()

    async def add_ingress(self, name, **report):
        self.living_ingresses.add(name)
        return await self._join(name, ingress_report(**report))

    async def add_replica(self, name, **report):
        self.living_replicas.add(name)
        replica = await self._join(name, replica_report(**report))
        await until(lambda: name in replica.client.table.replicas)
        return replica

    async def load(self, name, pinned=None):
        return await self.coordinator.load(name, f".{name}", False, pinned)

    async def _join(self, name, report):
        member = Member(ControllerClient(self.peer, name, MODEL_ID), report)
        await until(lambda: member.response)
        return member

    async def _address(self):
        if self.address is None:
            raise PeerLostError("ActorDiedError")
        return self.address

    async def _answer(self, connection):
        self._connections.append(connection)
        await self.coordinator.answer_polls(connection)


@asynccontextmanager
async def running_cluster(folder):
    cluster = Cluster(folder)
    await cluster.start_controller()
    with closing(cluster):
        yield cluster


@in_loop
async def test_a_change_succeeds_only_once_every_living_ingress_has_it(tmp_path, monkeypatch):
    async with running_cluster(tmp_path) as cluster:
        steady = await cluster.add_ingress("steady")
        shaky = await cluster.add_ingress("shaky")
        info = await cluster.load("a")
        assert steady.client.table.names["a"] == shaky.client.table.names["a"]
        assert steady.client.table.names["a"].active == info

        await shaky.pause()
        with monkeypatch.context() as impatient:
            impatient.setattr(coordinator, "ACKNOWLEDGE_SECONDS", 3 * coordinator.SILENT_SECONDS)
            with pytest.raises(UnavailableError, match="stored, but an ingress has not"):
                await cluster.coordinator.unload("a")
        shaky.resume()
        await cluster.load("b")
        assert set(shaky.client.table.names) == {"b"}

        await shaky.pause()
        cluster.living_ingresses.remove("shaky")
        await cluster.load("c")
        assert set(steady.client.table.names) == {"b", "c"}


@in_loop
async def test_a_route_succeeds_only_once_every_living_ingress_has_it(tmp_path, monkeypatch):
    monkeypatch.setattr(coordinator, "ACKNOWLEDGE_SECONDS", 3 * coordinator.SILENT_SECONDS)
    async with running_cluster(tmp_path) as cluster:
        await cluster.load("a")
        ingress = await cluster.add_ingress("ingress")
        await ingress.pause()
        with pytest.raises(UnavailableError, match="stored, but an ingress has not"):
            await cluster.coordinator.route("alias", [WeightedModel("a", 1.0)])
        ingress.resume()
        await until(lambda: "alias" in ingress.client.table.names)
        assert ingress.client.table.names["alias"].targets == (("a", None, 1.0),)


@in_loop
async def test_a_new_controller_waits_for_an_ingress_that_it_has_never_heard(tmp_path, monkeypatch):
    monkeypatch.setattr(coordinator, "ACKNOWLEDGE_SECONDS", 3 * coordinator.SILENT_SECONDS)
    async with running_cluster(tmp_path) as cluster:
        await (await cluster.add_ingress("paused")).pause()
        cluster.close()
        await cluster.start_controller()
        with pytest.raises(UnavailableError, match="has not acknowledged"):
            await cluster.load("a")


@in_loop
async def test_a_new_controllers_first_table_has_the_names_and_the_running_replicas(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(coordinator, "STARTUP_SECONDS", 60)
    async with running_cluster(tmp_path) as cluster:
        replica = await cluster.add_replica("replica")
        ingress = await cluster.add_ingress("ingress")
        info = await cluster.load("a")
        await replica.pause()
        await ingress.pause()
        cluster.close()
        await cluster.start_controller()

        first_poll = asyncio.create_task(ingress.client.sync(ingress.report))
        await asyncio.wait([first_poll], timeout=0.3)
        replica.resume()
        await first_poll
        table = ingress.client.table
        assert (table.version.epoch, table.replicas) == (2, ("replica",))
        assert table.names["a"].active == info


@in_loop
async def test_a_replica_leaves_the_table_when_it_dies_or_while_it_is_silent(tmp_path, monkeypatch):
    async with running_cluster(tmp_path) as cluster:
        ingress = await cluster.add_ingress("ingress")
        dead = await cluster.add_replica("dead")
        silent = await cluster.add_replica("silent")
        await until(lambda: len(ingress.client.table.replicas) == 2)

        monkeypatch.setattr(coordinator, "LOST_SECONDS", 1000)
        await dead.pause()
        await silent.pause()
        cluster.living_replicas.remove("dead")
        await until(lambda: ingress.client.table.replicas == ("silent",))
        monkeypatch.setattr(coordinator, "LOST_SECONDS", 0.3)
        await until(lambda: ingress.client.table.replicas == ())
        assert cluster.coordinator.status("ingress").replicas == ()
        silent.resume()
        await until(lambda: ingress.client.table.replicas == ("silent",))


@in_loop
async def test_an_ingress_hears_of_the_replicas_and_of_the_others_load(tmp_path):
    async with running_cluster(tmp_path) as cluster:
        await cluster.add_replica("r1", max_model_len=100, resident=frozenset(["digest"]))
        await cluster.add_replica("r2", max_model_len=50)
        await cluster.add_ingress("other", load={"r1": 1, "r2": 2})
        await cluster.add_ingress("another", load={"r1": 10})
        ingress = await cluster.add_ingress("own", load={"r1": 100})
        assert ingress.response.others_load == {"r1": 11, "r2": 2}
        assert ingress.response.resident == {"r1": {"digest"}, "r2": set()}
        assert ingress.response.max_model_len == 50
        assert len(cluster.coordinator.status("own").other_ingresses) == 2


@in_loop
async def test_an_adapter_in_demand_is_pinned(tmp_path):
    async with running_cluster(tmp_path) as cluster:
        replica = await cluster.add_replica("replica")
        hot = await cluster.load("hot")
        await cluster.load("cold")
        await cluster.add_ingress("ingress", arrivals=[hot.digest] * 100)
        assert await until(lambda: replica.client.table.pins("replica")) == [hot]


@in_loop
async def test_pins_and_adapters_must_fit_the_smallest_pool(tmp_path):
    async with running_cluster(tmp_path) as cluster:
        with pytest.raises(UnavailableError, match="no replica is running"):
            await cluster.load("a", pinned=True)
        await cluster.add_replica("large", budget_bytes=10_000)
        await cluster.add_replica("small", budget_bytes=500)
        await cluster.load("a", pinned=True)
        with pytest.raises(RequestError, match="half of a replica's adapter budget"):
            await cluster.load("b", pinned=True)
        assert cluster.validator.rooms[-1].pool_bytes == 2000


@in_loop
async def test_an_operators_pin_reaches_the_replicas_and_a_newcomer_before_it_joins(tmp_path):
    async with running_cluster(tmp_path) as cluster:
        replica = await cluster.add_replica("first")
        info = await cluster.load("a")
        await cluster.coordinator.pin("a", True)
        assert await until(lambda: replica.client.table.pins("first")) == [info]
        assert await cluster.coordinator.initial_pins("second", replica_report()) == [info]
        assert replica.client.table.replicas == ("first",)


@in_loop
async def test_a_pin_follows_a_route_unless_that_takes_more_than_the_pins_room(tmp_path):
    async with running_cluster(tmp_path) as cluster:
        replica = await cluster.add_replica("replica", budget_bytes=500)
        own = await cluster.load("a", pinned=True)
        other = await cluster.load("b")
        await cluster.load("c")
        for models, pin in [("b", other), ("bc", own)]:
            await cluster.coordinator.route("a", [WeightedModel(model, 1.0) for model in models])
            await until(lambda pin=pin: replica.client.table.pins("replica") == [pin])


@in_loop
async def test_a_route_that_has_no_room_changes_only_its_own_pin(tmp_path):
    async with running_cluster(tmp_path) as cluster:
        replica = await cluster.add_replica("replica", budget_bytes=1000)
        wide = await cluster.load("wide", pinned=True)
        await cluster.load("narrow", pinned=True)
        target, *_ = [await cluster.load(name) for name in "abc"]
        for name, models in [("wide", "bc"), ("narrow", "a")]:
            await cluster.coordinator.route(name, [WeightedModel(model, 1.0) for model in models])
        await until(lambda: set(replica.client.table.pins("replica")) == {wide, target})


@in_loop
async def test_a_copy_goes_once_no_name_and_no_ingress_can_need_it(tmp_path):
    async with running_cluster(tmp_path) as cluster:
        ingress = await cluster.add_ingress("ingress")
        named, running, unused = [(await cluster.load(name)).digest for name in "abc"]
        ingress.report = ingress_report(digests_in_use=frozenset([running]))
        await cluster.coordinator.unload("b")
        await cluster.coordinator.unload("c")
        await until(lambda: unused not in cluster.validator.stored())
        assert cluster.validator.stored() == {named, running}

        # An ingress that is silent may have taken requests that its last report does not show.
        await (await cluster.add_ingress("silent")).pause()
        await asyncio.sleep(2 * coordinator.SILENT_SECONDS)
        ingress.report = ingress_report()
        await asyncio.sleep(20 * coordinator.COLLECT_SECONDS)
        assert running in cluster.validator.stored()
        cluster.living_ingresses.remove("silent")
        await until(lambda: cluster.validator.stored() == {named})


@in_loop
async def test_a_drain_ends_when_every_ingress_has_no_request_left(tmp_path):
    async with running_cluster(tmp_path) as cluster:
        await cluster.add_ingress("idle", is_drained=True)
        busy = await cluster.add_ingress("busy")
        drain = asyncio.create_task(cluster.coordinator.drain())
        await until(lambda: busy.response.is_draining)
        await asyncio.wait([drain], timeout=0.2)
        assert not drain.done()
        busy.report = ingress_report(is_drained=True)
        await asyncio.wait_for(drain, coordinator.DRAIN_SECONDS / 2)


@in_loop
async def test_a_member_of_another_base_model_gets_no_table_and_no_traffic(tmp_path):
    async with running_cluster(tmp_path) as cluster:
        stranger = ControllerClient(cluster.peer, "stranger", "another model")
        with pytest.raises(UnavailableError, match="another base model"):
            await stranger.sync(replica_report())
        ingress = await cluster.add_ingress("ingress")
        assert ingress.response.resident == {}


@in_loop
async def test_a_call_waits_for_as_long_as_the_controller_answers_polls(tmp_path, monkeypatch):
    monkeypatch.setattr(controller_client, "PATIENCE_SECONDS", 1)
    async with running_cluster(tmp_path) as cluster:
        cluster.peer.methods["download"] = asyncio.sleep
        client = (await cluster.add_ingress("ingress")).client
        assert await client.call("download", 1.5, "done") == "done"
        cluster.close()
        with pytest.raises(UnavailableError, match="controller is restarting"):
            await client.call("download", 60)
        assert not client.is_connected
