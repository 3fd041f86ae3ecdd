"""The soak's tenants: what they ask, how they change a name, and whether each reply is right."""

import asyncio
import itertools
import math
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from lora_serve.commands.bench.client import TIMED_OUT, Client
from lora_serve.commands.bench.stream import Reply
from lora_serve.commands.bench.workloads import Call, Traffic

from .subject import ADAPTERS, BASE, HUNG_SECONDS, KEYS, Subject, bearer

MOVING = "acme-moving"
"""The name that is pushed, loaded and routed to one adapter after another."""
_VERSIONS = [name for name in ADAPTERS if name.startswith("acme")]
_DISCONNECT_SHARE = 0.2


@dataclass
class Binding:
    """The time during which a new request for MOVING may get one of these adapters."""

    adapters: list[str]
    since: float
    until: float = math.inf


class Tenants:
    """Asks, and judges by what each model answered alone. Each method blocks."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._calls = _varied_calls()
        self._bindings: list[Binding] = []
        self._versions = itertools.cycle(_VERSIONS)
        self._answers: dict[tuple[str, int], list[int]] = {}

    def learn_answers(self) -> None:
        for model, index in itertools.product([BASE, *ADAPTERS], range(len(self._calls))):
            reply = self._send(model, index, patience=None)
            if reply.error:
                raise SystemExit(f"{model} failed before any fault: {reply.error}")
            self._answers[model, index] = reply.token_ids
        if len({tuple(tokens) for tokens in self._answers.values()}) < len(self._answers):
            raise SystemExit("Two requests have the same answer, so a mix-up could go unseen.")

    def ask(self) -> tuple[str, Reply]:
        """Send a random request, perhaps hang up on it, and name the outcome."""
        index = random.randrange(len(self._calls))
        model = random.choice([BASE, MOVING, MOVING, *ADAPTERS])
        patience = random.uniform(0.01, 1) if random.random() < _DISCONNECT_SHARE else None
        reply = self._send(model, index, patience)

        length = len(reply.token_ids) if reply.error else None
        allowed = [self._answers[name, index][:length] for name in self._meanings(reply)]
        if reply.token_ids not in allowed:
            return "wrong", reply
        if reply.error == TIMED_OUT:
            return "disconnected" if patience else "hung", reply
        return "failed" if reply.error else "right", reply

    def changes(self) -> Iterator[Callable[[], None]]:
        """Yield each way to change MOVING, round and round."""
        return itertools.cycle([self.push, self.route_a_canary, self.load, self.route_an_alias])

    def push(self) -> None:
        version = next(self._versions)
        folder = self._subject.adapter_dir / version
        files = {path.name: (path.name, path.read_bytes()) for path in folder.iterdir()}
        with self._binding([version]):
            path, headers = f"/v1/adapters/{MOVING}", bearer(KEYS["acme"])
            self._subject.http.put(path, files=files, headers=headers).raise_for_status()

    def load(self) -> None:
        version = next(self._versions)
        body = {"lora_name": MOVING, "lora_path": version, "load_inplace": True}
        with self._binding([version]):
            self._subject.post("/v1/load_lora_adapter", body).raise_for_status()

    def route_a_canary(self) -> None:
        self._route([next(self._versions), next(self._versions)])

    def route_an_alias(self) -> None:
        self._route([next(self._versions)])

    def _route(self, versions: list[str]) -> None:
        targets = [{"model": version, "weight": 1} for version in versions]
        body = {"lora_name": MOVING, "targets": targets}
        with self._binding(versions):
            self._subject.post("/v1/route_lora_adapter", body, KEYS["acme"]).raise_for_status()

    @contextmanager
    def _binding(self, adapters: list[str]) -> Iterator[None]:
        """Note a change. One that fails may have taken effect, so only a success ends the older."""
        self._bindings.append(Binding(adapters, since=time.perf_counter()))
        yield
        for older in self._bindings[:-1]:
            older.until = min(older.until, time.perf_counter())

    def _meanings(self, reply: Reply) -> list[str]:
        """List the models that a request's name may have stood for when it was admitted."""
        if reply.call.model != MOVING:
            return [reply.call.model]
        admitted = reply.arrivals[0] if reply.arrivals else reply.ended
        return [
            adapter
            for binding in self._bindings
            if binding.since <= admitted and reply.sent <= binding.until
            for adapter in binding.adapters
        ]

    def _send(self, model: str, index: int, patience: float | None) -> Reply:
        tenant = random.choice(list(KEYS)) if model == BASE else model.partition("-")[0]

        async def stream() -> Reply:
            async with Client(self._subject.url, KEYS[tenant], HUNG_SECONDS) as client:
                call = replace(self._calls[index], model=model)
                return (await client.record(call, patience)).parse()

        return asyncio.run(stream())


def _varied_calls() -> list[Call]:
    """Make calls that are short and long, greedy and seeded.

    Two share a prefix, and all repeat, to work the prefix cache and its snapshots.
    """
    (long,) = Traffic(prompt_tokens=150).burst([BASE])
    ids = {"return_token_ids": True}
    return [
        Call(BASE, long.prompt, 12, extra=ids | {"temperature": 1, "seed": 1}),
        Call(
            BASE, long.prompt[:40], 200, extra=ids | {"temperature": 0.8, "top_p": 0.9, "seed": 2}
        ),
        Call(BASE, long.prompt[-7:], 40, extra=ids | {"repetition_penalty": 1.5}),
    ]
