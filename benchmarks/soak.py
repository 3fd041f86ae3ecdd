"""Keeps a server under mixed traffic, with disconnects, replaced adapters and killed workers.

Damaged files, endless templates and oversized requests are mixed in, and each must get its proper
reply. The soak passes if no token is wrong, no request hangs, requests fail only just after a kill,
and memory stays flat. The right tokens are those that the same server gave for each request alone,
before the trouble began.
"""

import asyncio
import contextlib
import math
import random
import shutil
import signal
import statistics
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil
from harness.contenders.processes import signal_all
from harness.contenders.servers import LoraServe
from harness.inputs import MODEL, standard_adapters
from harness.pairs import Result
from harness.script import Report, argument_parser, positive
from harness.stress.troubles import Troubles, WrongReplyError, write_troubled_adapters

from lora_serve.commands.bench.client import TIMED_OUT, Client
from lora_serve.commands.bench.stream import Reply
from lora_serve.commands.bench.workloads import Call, Traffic

ADAPTERS = standard_adapters(6)
MAX_LORAS = 3
MOVING = "moving"
"""The name that is bound to each of VERSIONS in turn."""
VERSIONS = ADAPTERS.names[:2]
NUM_CLIENTS = 8
DISCONNECT_SHARE = 0.2
HUNG_SECONDS = 180
RECOVERY_SECONDS = 60
REPLACE_SECONDS = 5
TROUBLE_SECONDS = 5
MAX_MEMORY_GROWTH = 1.1
FAULTS = ("wrong", "hung", "failed")


@dataclass
class Binding:
    """The time during which a new request for MOVING may get this version."""

    version: str
    since: float
    until: float = math.inf


@dataclass
class Soak:
    """The traffic, the faults and the tally of one soak."""

    server: LoraServe
    troubles: Troubles
    calls: list[Call]
    """Each is sent to every model."""
    answers: dict[tuple[str, int], list[int]] = field(default_factory=dict)
    bindings: list[Binding] = field(default_factory=list)
    kills: list[float] = field(default_factory=list)
    outcomes: Counter[str] = field(default_factory=Counter)
    memory: dict[str, list[int]] = field(
        default_factory=lambda: {"workers": [], "other processes": []}
    )
    deadline: float = 0

    def learn_answers(self) -> None:
        """Record what each model answers to each call when it runs alone."""
        for model in (MODEL, *ADAPTERS.names):
            replies = self.server.send(
                [replace(call, model=model) for call in self.calls], concurrency=1
            )
            self.answers |= {(model, index): reply.token_ids for index, reply in enumerate(replies)}
        if len({tuple(tokens) for tokens in self.answers.values()}) < len(self.answers):
            raise SystemExit("Two requests have the same answer, so a mix-up could go unseen.")

    async def run(self, seconds: int, kill_seconds: int) -> None:
        """Run the clients and the faults side by side until the time is up."""
        await self._bind(VERSIONS[0])
        self.deadline = time.perf_counter() + seconds
        async with (
            Client(self.server.url, timeout=HUNG_SECONDS) as client,
            asyncio.TaskGroup() as tasks,
        ):
            for _ in range(NUM_CLIENTS):
                tasks.create_task(self._keep_asking(client))
            tasks.create_task(self._keep_replacing())
            tasks.create_task(self._keep_troubling())
            tasks.create_task(self._keep_killing(kill_seconds))
            tasks.create_task(self._keep_sampling_memory(seconds / 30))

    async def _wait(self, seconds: float) -> bool:
        """Sleep, and return False if the soak is over by then."""
        await asyncio.sleep(min(seconds, self.deadline - time.perf_counter()))
        return time.perf_counter() < self.deadline

    async def _keep_asking(self, client: Client) -> None:
        while await self._wait(random.uniform(0, 0.5)):
            index = random.randrange(len(self.calls))
            model = random.choice([MODEL, MOVING, MOVING, *ADAPTERS.names])
            call = replace(self.calls[index], model=model)
            patience = random.uniform(0.01, 1) if random.random() < DISCONNECT_SHARE else None
            reply = (await client.record(call, patience)).parse()
            outcome = self.judge(reply, index, impatient=patience is not None)
            self.outcomes[outcome] += 1
            if outcome in FAULTS:
                print(
                    f"{outcome}: {call.model}, request {index}: {reply.error or reply.token_ids}",
                    flush=True,
                )

    def judge(self, reply: Reply, index: int, *, impatient: bool) -> str:
        """Name the outcome of `self.calls[index]`. An `impatient` client hung up on purpose."""
        models = [reply.call.model]
        if reply.call.model == MOVING:
            admitted = reply.arrivals[0] if reply.arrivals else reply.ended
            models = [
                binding.version
                for binding in self.bindings
                if binding.since <= admitted and reply.sent <= binding.until
            ]
        length = len(reply.token_ids) if reply.error else None
        if reply.token_ids not in [self.answers[model, index][:length] for model in models]:
            return "wrong"
        if reply.error is None:
            return "right"
        if reply.error == TIMED_OUT:
            return "disconnected" if impatient else "hung"
        return "failed after a kill" if self._near_a_kill(reply.sent, reply.ended) else "failed"

    def _near_a_kill(self, start: float, end: float) -> bool:
        return any(kill <= end and start <= kill + RECOVERY_SECONDS for kill in self.kills)

    async def _keep_replacing(self) -> None:
        while await self._wait(REPLACE_SECONDS):
            await self._bind(VERSIONS[len(self.bindings) % len(VERSIONS)])

    async def _bind(self, version: str) -> None:
        """Load `version` under the name MOVING."""
        # A call that fails may still have taken effect, so only a success ends the older bindings.
        binding = Binding(version, since=time.perf_counter())
        self.bindings.append(binding)
        try:
            await asyncio.to_thread(self.server.load, MOVING, Path(version), load_inplace=True)
        except OSError as error:
            self._count_failure("A replacement", error, binding.since)
            return
        self.outcomes["replacements"] += 1
        for older in self.bindings[:-1]:
            older.until = min(older.until, time.perf_counter())

    async def _keep_troubling(self) -> None:
        for trouble in self.troubles.in_turn():
            if not await self._wait(TROUBLE_SECONDS):
                return
            started = time.perf_counter()
            try:
                await asyncio.to_thread(trouble)
                self.outcomes[trouble.__name__.replace("_", " ")] += 1
            except WrongReplyError as error:
                print(f"wrong: {trouble.__name__}: {error}", flush=True)
                self.outcomes["wrong"] += 1
            except OSError as error:
                self._count_failure(trouble.__name__, error, started)

    def _count_failure(self, what: str, error: OSError, started: float) -> None:
        print(f"{what} failed: {error}", flush=True)
        is_excused = self._near_a_kill(started, time.perf_counter())
        self.outcomes["failed after a kill" if is_excused else "failed"] += 1

    async def _keep_killing(self, seconds: int) -> None:
        while await self._wait(seconds):
            if workers := await asyncio.to_thread(self.server.workers):
                self.kills.append(time.perf_counter())
                signal_all([random.choice(workers)], signal.SIGKILL)
                print(f"Killed a worker. So far: {dict(self.outcomes)}", flush=True)

    async def _keep_sampling_memory(self, seconds: float) -> None:
        while await self._wait(seconds):
            # There is nothing to measure while a killed worker is being replaced.
            with contextlib.suppress(OSError, LookupError, psutil.Error):
                sample = await asyncio.to_thread(self.server.memory)
                self.memory["workers"].append(sample.worker)
                self.memory["other processes"].append(sample.others)


def varied_calls() -> list[Call]:
    """Make calls that are short and long, greedy and seeded.

    Two share a prefix, and all repeat, to work the prefix cache.
    """
    (long,) = Traffic(prompt_tokens=150).burst([MODEL])
    ids = {"return_token_ids": True}
    return [
        Call(MODEL, long.prompt, 12, extra=ids | {"temperature": 1, "seed": 1}),
        Call(
            MODEL, long.prompt[:40], 32, extra=ids | {"temperature": 0.8, "top_p": 0.9, "seed": 2}
        ),
        Call(MODEL, long.prompt[-7:], 20, extra=ids | {"repetition_penalty": 1.5}),
    ]


def late_growth(samples: list[int]) -> float:
    """Compare the last third of the samples with the middle third. Caches fill during the first."""
    third = len(samples) // 3
    if not third:
        raise SystemExit("The soak was too short to sample memory.")
    return statistics.median(samples[-third:]) / statistics.median(samples[third:-third])


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument(
        "--seconds", type=positive, default=600, help="how long to run (default: 600)"
    )
    parser.add_argument(
        "--kill-every", type=positive, default=130, help="seconds between kills (default: 130)"
    )
    parser.add_argument("--replicas", type=positive, default=2, help="(default: 2)")
    args = parser.parse_args()

    report = Report(args.json)
    flags = [f"--replicas={args.replicas}", f"--max-loras={MAX_LORAS}"]
    flags += ["--max-model-len=512", "--pool-memory=256MiB"]
    with contextlib.ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        adapter_dir = shutil.copytree(ADAPTERS.folder, scratch / "adapters")
        write_troubled_adapters(adapter_dir)
        state_dir = scratch / "state"
        server = cleanup.enter_context(
            LoraServe("--adapter-dir", adapter_dir, "--state-dir", state_dir, *flags)
        )
        soak = Soak(server, Troubles(server, adapter_dir, state_dir), varied_calls())
        soak.learn_answers()
        asyncio.run(soak.run(args.seconds, args.kill_every))
        server.wait_until_healthy()
        last = server.send(soak.calls)
        soak.outcomes.update(
            soak.judge(reply, index, impatient=False) for index, reply in enumerate(last)
        )

    print(f"Kills: {len(soak.kills)}. Outcomes: {dict(soak.outcomes)}")
    report.note(
        seconds=args.seconds,
        kills=len(soak.kills),
        outcomes=soak.outcomes,
        memory_bytes=soak.memory,
    )
    report.add(Result("Right", [soak.outcomes["right"]], at_least=len(last) + 1, unit="requests"))
    for fault in FAULTS:
        report.add(Result(fault.capitalize(), [soak.outcomes[fault]], at_most=0, unit="requests"))
    for processes, samples in soak.memory.items():
        title = f"Memory of the {processes}, late against midway"
        report.add(Result(title, [late_growth(samples)], at_most=MAX_MEMORY_GROWTH))
    raise SystemExit(0 if report.finish() else 1)


if __name__ == "__main__":
    main()
