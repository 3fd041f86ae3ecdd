"""An ingress's service, with a controller that the test plays."""

import asyncio
from types import SimpleNamespace

from lora_serve.adapters.versions import Binding
from lora_serve.cluster.deployments.cluster_service import ClusterService
from lora_serve.cluster.transport.messages import SyncResponse
from lora_serve.config import ServerConfig
from lora_serve.identity import NamedAdapter
from lora_serve.placement.table import TableLog
from lora_serve.serving.tenants.tenant import ADMIN, Tenant
from lora_serve.tenancy import current_tenant
from tests.asyncio_helpers import in_loop, until
from tests.cluster.without_ray import MODEL_ID, LocalPeer
from tests.simulation import adapter


def make_service(folder, **controller_methods):
    setup = SimpleNamespace(
        config=ServerConfig(model="base"), limits=None, model_id=MODEL_ID, state_dir=str(folder)
    )
    return ClusterService(setup, "ingress", LocalPeer(**controller_methods), LocalPeer())


@in_loop
async def test_a_tenant_has_one_first_read_under_way_even_if_its_clients_leave(tmp_path):
    asked = []
    may_end = asyncio.Event()

    async def resolve(name):
        asked.append(name)
        if name.startswith("acme"):
            await may_end.wait()
        return NamedAdapter(name, adapter(name))

    async def ask(tenant, name):
        current_tenant.set(tenant)
        return await service.resolve(name)

    service = make_service(tmp_path, resolve=resolve)
    *impatient, patient = (asyncio.create_task(ask("acme", f"acme-{n}")) for n in range(20))
    await until(lambda: asked)
    for task in impatient:
        task.cancel()
    await asyncio.wait(impatient)
    await asyncio.create_task(ask("globex", "globex-0"))
    assert asked == ["acme-0", "globex-0"]

    may_end.set()
    assert (await patient).name == "acme-19"
    assert asked[2:] == ["acme-19"]


@in_loop
async def test_a_tenants_changes_take_turns_and_the_admins_do_not(tmp_path):
    under_way = []
    may_end = asyncio.Event()

    async def route(name, targets, tenant):
        under_way.append(tenant)
        await may_end.wait()

    async def ask(tenant):
        current_tenant.set(tenant.name)
        await service.route("name", [], tenant)

    service = make_service(tmp_path, route=route)
    acme, globex = Tenant("acme"), Tenant("globex")
    calls = asyncio.gather(*map(ask, [acme] * 5 + [ADMIN] * 5 + [globex]))
    await until(lambda: globex in under_way)
    assert (under_way.count(acme), under_way.count(ADMIN)) == (1, 5)
    may_end.set()
    await calls


@in_loop
async def test_a_label_goes_with_its_name_but_not_before_the_table_could_have_it(tmp_path):
    async def sync(report):
        service.traffic.count_request("new")  # The controller has resolved it during the poll.
        return SyncResponse(updates=[])

    service = make_service(tmp_path)
    service._controller.table = TableLog(epoch=1).bind({"kept": Binding(adapter("kept"))}, ())
    service._controller.sync = sync
    for label in ("base", "(sum)", "kept", "unloaded"):
        service.traffic.count_request(label)
    await service.follow_table()
    assert service.traffic.models.keys() == {"base", "(sum)", "kept", "new"}
