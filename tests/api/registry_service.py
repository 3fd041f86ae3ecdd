"""The real registry, store and uploads as a `Service`. A reply's text is its adapter's digest."""

import asyncio
from contextlib import contextmanager
from pathlib import Path

from lora_serve.engine.request import Output, Token
from lora_serve.registry.sources.uploads import Uploads
from tests.api.scripted import ScriptedService
from tests.api.serving import serving
from tests.registry.local_registry import rescan, start_registry


class RegistryService(ScriptedService):
    def __init__(self, tokenizer, base, state_dir, **settings):
        super().__init__(tokenizer)
        self.state_dir = state_dir
        self.script = self._say_digest
        self.registry = None
        self._start = lambda run: start_registry(base, state_dir, run, **settings)
        self._uploads = Uploads(str(state_dir))

    async def restart(self, run="run"):
        self.registry = await self._start(run)

    async def rescan(self):
        await rescan(self.registry)

    def leftovers(self):
        """List the uploads, and the stored copies that no name refers to."""
        uploads = list(Path(self.state_dir).glob("uploads/*"))
        copies = Path(self.state_dir).glob("adapters/*.safetensors")
        return uploads + [path for path in copies if path.stem not in self.registry.digests]

    def bindings(self):
        return self.registry.log.table.names

    async def canonical_name(self, asked, tenant):
        return await self.registry.canonical_name(asked, tenant)

    async def resolve(self, name):
        return await self.registry.resolve(name)

    async def load(self, name, path, *, replace, pinned):
        return await self.registry.load(name, path, replace=replace, pinned=pinned)

    async def push(self, name, chunks, *, activate, tenant):
        async with self._uploads.receive("ingress", chunks) as upload:
            return await self.registry.push(name, upload, activate=activate, tenant=tenant)

    async def route(self, name, targets, tenant):
        return await self.registry.route(name, targets, tenant)

    async def unload(self, name, tenant):
        await self.registry.unload(name, tenant)

    async def pin(self, name, pinned):
        await self.registry.pin(name, pinned)

    async def status(self):
        self.adapters = {name: info for name, info in self.registry.published.items() if info}
        self.pins = set(self.registry.pinned)
        return await super().status()

    async def _say_digest(self, request):
        text = request.adapter.digest if request.adapter else "base"
        tokens = tuple(Token(i, -0.5, ((i, -0.5),)) for i in self.tokenizer.encode(text))
        yield Output(request.id, tokens, "length")


def run_in(server, coroutine):
    """Run a coroutine of the service on its server's loop."""
    return asyncio.run_coroutine_threadsafe(coroutine, server.loop).result()


@contextmanager
def serving_registry(tokenizer, base, state_dir, *, api=None, **settings):
    """`settings` are the registry's, and `api` has those of the routes."""
    service = RegistryService(tokenizer, base, state_dir, served_model_name="base", **settings)
    with serving(service, tokenizer, **api or {}) as server:
        run_in(server, service.restart())
        yield server


def files_of(folder):
    names = ("adapter_config.json", "adapter_model.safetensors")
    return {name: (name, (folder / name).read_bytes()) for name in names}


def push(http, name, folder, **params):
    return http.put(f"/v1/adapters/{name}", files=files_of(folder), params=params)


def route(http, name, *models, **weights):
    targets = [{"model": model} for model in models]
    targets += [{"model": model, "weight": weight} for model, weight in weights.items()]
    return http.post("/v1/route_lora_adapter", json={"lora_name": name, "targets": targets})


def unload(http, name):
    return http.post("/v1/unload_lora_adapter", json={"lora_name": name})


def ask(http, model, **fields):
    """Return the digest that answered, once the reply names it too, or else the status."""
    reply = http.post("/v1/completions", json={"model": model, "prompt": "hi", **fields})
    if not reply.is_success:
        return reply.status_code
    body = reply.json()
    text = body["choices"][0]["text"]
    assert body["model"] == model
    assert reply.headers.get("x-adapter-digest", "base") == text
    assert body.get("system_fingerprint", "base") == text
    return text
