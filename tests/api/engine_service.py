"""The real engine as a `Service`, without a cluster."""

import asyncio
from functools import partial

from lora_serve.adapters.versions import Binding
from lora_serve.errors import UnavailableError, UnknownModelError
from lora_serve.identity import NamedAdapter
from tests.local import LocalLLM


class EngineService(LocalLLM):
    def __init__(self, model, adapter_folders, **options):
        super().__init__(model, **options)
        self.limits = self._limits
        self._adapters = {name: self._read(folder) for name, folder in adapter_folders.items()}

    def is_ready(self):
        return True

    def bindings(self):
        return {name: Binding(info) for name, info in self._adapters.items()}

    async def canonical_name(self, asked, tenant):
        return asked

    async def resolve(self, name):
        if name not in self._adapters:
            raise UnknownModelError(f"no adapter is named {name!r}", "model")
        return NamedAdapter(name, self._adapters[name])

    async def status(self):
        raise UnavailableError("there is no controller")

    async def tokenizer_folder(self, adapter):
        return self._tokenizer_folder(adapter)

    async def generate(self, request):
        loop = asyncio.get_running_loop()
        queue = asyncio.Queue()
        with self._router.listen(
            [request.id], partial(loop.call_soon_threadsafe, queue.put_nowait)
        ):
            self._engine.add_requests(request)
            try:
                while True:
                    output = await queue.get()
                    if output.error:
                        raise output.error
                    yield output
                    if output.is_last:
                        return
            finally:
                self._engine.abort_request(request.id)
