"""A service that follows a test's script: replies and faults that no tiny model gives at will."""

import asyncio
import hashlib

from lora_serve.adapters.versions import Binding
from lora_serve.engine.admission import ModelLimits
from lora_serve.engine.request import Output, Token
from lora_serve.engine.stats import Counters, EngineStats
from lora_serve.errors import ConflictError, UnknownModelError
from lora_serve.identity import AdapterInfo, NamedAdapter
from lora_serve.serving.service import ClusterStatus, ReplicaStatus

VOCAB_SIZE = 320


def adapter(path, **fields):
    return AdapterInfo(hashlib.sha256(path.encode()).hexdigest(), 1000, VOCAB_SIZE, **fields)


class ScriptedService:
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.end_token = tokenizer.vocabulary.token_id("</s>")
        self.limits = ModelLimits(4096, VOCAB_SIZE, frozenset([self.end_token]))
        self.reset()

    def reset(self):
        self.adapters = {name: adapter(name) for name in ("poet", "org/clerk")}
        self.folders = {}
        self.pins = {"poet"}
        self.requests = []
        self.running = 0
        self.other_ingresses = ()
        self.ready = True
        self.say("the quick brown fox")

    def say(self, text, per_output=1):
        token_ids = [*self.tokenizer.encode(text), self.end_token]

        async def script(request):
            tokens = [Token(i, -0.5, ((i, -0.5),)) for i in token_ids[: request.max_tokens]]
            reason = "stop" if len(tokens) == len(token_ids) else "length"
            for start in range(0, len(tokens) or 1, per_output):
                is_last = start + per_output >= len(tokens)
                yield Output(
                    request.id,
                    tuple(tokens[start : start + per_output]),
                    reason if is_last else None,
                )

        self.script = script

    def misbehave(self, after_tokens, error=None, when=lambda request: True):
        """Raise `error`, or without one, never go on."""

        async def script(request):
            for _ in range(after_tokens if when(request) else 1):
                yield Output(request.id, (Token(70, -0.5),))
            if error and when(request):
                await asyncio.sleep(0.05)
                raise error
            await asyncio.Event().wait()

        self.script = script

    async def generate(self, request):
        self.requests.append(request)
        self.running += 1
        try:
            async for output in self.script(request):
                await asyncio.sleep(0)
                yield output
        finally:
            self.running -= 1

    def is_ready(self):
        return self.ready

    def bindings(self):
        return {name: Binding(info) for name, info in self.adapters.items()}

    async def canonical_name(self, asked, tenant):
        return asked

    async def resolve(self, name):
        if name not in self.adapters:
            raise UnknownModelError(f"no model or adapter is named {name!r}", "model")
        return NamedAdapter(name, self.adapters[name])

    async def tokenizer_folder(self, info):
        return self.folders[info.digest]

    async def load(self, name, path, *, replace, pinned):
        if name in self.adapters and not replace:
            raise ConflictError(f"{name!r} is in use", "lora_name")
        self.adapters[name] = adapter(path)
        if pinned is not None:
            await self.pin(name, pinned)
        return self.adapters[name]

    async def push(self, name, chunks, *, activate, tenant):
        info = adapter(repr([chunk async for chunk in chunks]))
        if activate:
            self.adapters[name] = info
        return info

    async def route(self, name, targets, tenant):
        """Take no route. `RegistryService` has the real ones."""
        for target in targets:
            if target.model != "base":
                await self.resolve(target.model)
        return targets

    async def unload(self, name, tenant):
        await self.pin(name, False)
        del self.adapters[name]

    async def pin(self, name, pinned):
        await self.resolve(name)
        self.pins = self.pins | {name} if pinned else self.pins - {name}

    async def status(self):
        """Every adapter is on the first replica, and the pinned ones on both."""
        names = {info.digest: [name] for name, info in self.adapters.items()}
        pinned = frozenset(self.adapters[name].digest for name in self.pins)
        replicas = tuple(
            ReplicaStatus(
                f"replica-{i}",
                (1, 7),
                (("node", 100 + i),),
                EngineStats(
                    num_waiting=2,
                    num_running=3,
                    pool_bytes=10 << 20,
                    kv_bytes=2 << 20,
                    adapter_bytes=2 << 20,
                    kv_capacity_tokens=8192,
                    resident=resident,
                    pinned=pinned,
                    awaited=frozenset(["unloaded"]),
                    counters=Counters(num_requests=9, num_loads=4, num_evictions=1),
                ),
            )
            for i, resident in enumerate([frozenset(names), pinned])
        )
        return ClusterStatus((1, 7), replicas, names, self.other_ingresses, pinned)
