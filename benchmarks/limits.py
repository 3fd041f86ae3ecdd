"""Sends requests at the products of the stated limits, and watches memory and /health.

No request may harm its neighbours: it must not grow a process by 1 GB, or stall /health for a
second. Each goes to a fresh server, which is ended if it grows far past that. A request that is
still running at the time limit is abandoned.

By default the server is the API alone, with a long context and a fake engine that is never the
bottleneck. With --real it is `lora-serve serve`.
"""

import contextlib
import http.client
import json
import signal
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from harness.contenders.processes import family, signal_all
from harness.contenders.servers import LoraServe, Server
from harness.inputs import MODEL
from harness.script import argument_parser, positive
from harness.stress.limit_cases import CASES, CHAT, COMPLETIONS, HELLO, Case

API_ALONE = Path(__file__).parent / "harness" / "contenders" / "api_alone.py"
MAX_GROWTH_BYTES = 10**9
MAX_STALL_SECONDS = 1.0
FATAL_GROWTH_BYTES = 3 * 10**9
POOL_MEMORY = "512MiB"
"""Small, since the pages of the pool that a request touches count as the worker's growth."""


class Outcome(NamedTuple):
    """What one request did to the server."""

    case: str
    reply: str
    seconds: float
    growth_bytes: int
    """Of the process that grew most. A process that started meanwhile counts whole."""
    grower: str
    stall_seconds: float
    stall_cpu_seconds: float
    """The most that one process computed during a stall. Far below it, the machine was busy."""

    @property
    def is_within_bounds(self) -> bool:
        return self.growth_bytes < MAX_GROWTH_BYTES and self.stall_seconds < MAX_STALL_SECONDS

    def __str__(self) -> str:
        verdict = "ok  " if self.is_within_bounds else "OVER"
        growth = f"{self.growth_bytes / 1e6:5.0f} MB in {self.grower:<12.12}"
        stall = f"stall {self.stall_seconds:5.2f} s ({self.stall_cpu_seconds:5.2f} s of CPU)"
        return f"{verdict} {self.case:<25}{growth} {stall} {self.seconds:4.0f} s  {self.reply}"


class Watch:
    """Polls the resident memory of a server's processes, and its /health, until `stop`."""

    def __init__(self, server: Server) -> None:
        self.growth_bytes = 0
        self.grower = ""
        self.stall_seconds = 0.0
        self.stall_cpu_seconds = 0.0
        self._server = server
        self._resident_before = _resident_bytes(server)
        self._stopped = threading.Event()
        self._threads = ThreadPoolExecutor(2)
        self._polls = [
            self._threads.submit(self._repeat, poll)
            for poll in (self._poll_memory, self._poll_health)
        ]

    def stop(self) -> None:
        self._stopped.set()
        for poll in self._polls:
            poll.result()
        self._threads.shutdown()

    def _repeat(self, poll: Callable[[], None]) -> None:
        while not self._stopped.wait(0.05):
            poll()

    def _poll_memory(self) -> None:
        for process, resident in _resident_bytes(self._server).items():
            growth = resident - self._resident_before.get(process, 0)
            if growth > self.growth_bytes:
                self.growth_bytes = growth
                self.grower = _role(process)
        if self.growth_bytes > FATAL_GROWTH_BYTES:
            signal_all(family(self._server.pid), signal.SIGKILL)

    def _poll_health(self) -> None:
        before = _cpu_seconds(self._resident_before)
        started = time.perf_counter()
        with contextlib.suppress(OSError, http.client.HTTPException):
            self._server.fetch("/health", timeout=30)
        self.stall_seconds = max(self.stall_seconds, time.perf_counter() - started)
        for process, seconds in _cpu_seconds(before).items():
            self.stall_cpu_seconds = max(self.stall_cpu_seconds, seconds - before[process])


def _cpu_seconds(processes: Iterable[psutil.Process]) -> dict[psutil.Process, float]:
    seconds = {}
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            seconds[process] = times.user + times.system
    return seconds


def _resident_bytes(server: Server) -> dict[psutil.Process, int]:
    resident = {}
    for process in family(server.pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            resident[process] = process.memory_info().rss
    return resident


def _role(process: psutil.Process) -> str:
    """Name a process for the report."""
    with contextlib.suppress(psutil.NoSuchProcess):
        command = " ".join(process.cmdline())
        return "sandbox" if "serve_forks" in command else process.name().rpartition(":")[2]
    return "unknown"


def connect(server: Server, timeout: float) -> http.client.HTTPConnection:
    return http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=timeout)


def send(server: Server, case: Case, body: bytes, seconds: float) -> str:
    """Post `body`, drop the reply as it comes, and say what it was."""
    deadline = time.monotonic() + seconds
    with contextlib.closing(connect(server, seconds)) as connection:
        try:
            connection.request("POST", case.path, body)
            if not case.reads:
                time.sleep(seconds)
                return "not read"
            response = connection.getresponse()
            if response.status != 200:
                return f"{response.status} {response.read(130).decode(errors='replace')}"
            num_bytes = 0
            while time.monotonic() < deadline and (data := response.read1(1 << 20)):
                num_bytes += len(data)
            reply = f"200, {num_bytes / 1e6:.1f} MB"
            return reply if time.monotonic() < deadline else f"{reply}, abandoned"
        except TimeoutError:
            return "abandoned"
        except (OSError, http.client.HTTPException) as error:
            return type(error).__name__


def run_case(server: Server, name: str, seconds: float) -> Outcome:
    """Send one case to the server, and watch it meanwhile."""
    case = CASES[name]
    context_len = json.loads(server.fetch("/tokenize", {"messages": HELLO}))["max_model_len"]
    fields = case.body(context_len) | ({} if case.path == "/generate" else {"model": MODEL})
    body = json.dumps(fields, separators=(",", ":"), ensure_ascii=False).encode()
    watch = Watch(server)
    started = time.perf_counter()
    try:
        reply = send(server, case, body, seconds)
        elapsed = time.perf_counter() - started
        time.sleep(1)  # letting go of a request can stall too
    finally:
        watch.stop()
    return Outcome(
        name,
        reply,
        elapsed,
        watch.growth_bytes,
        watch.grower,
        watch.stall_seconds,
        watch.stall_cpu_seconds,
    )


def chat_overhead_milliseconds(server: Server, num_pairs: int = 500) -> float:
    """Measure how much longer a one-token chat takes than a completion of the same prompt."""
    token_ids = json.loads(server.fetch("/tokenize", {"messages": HELLO}))["tokens"]
    prompt = json.loads(server.fetch("/detokenize", {"tokens": token_ids}))["prompt"]
    with contextlib.closing(connect(server, 60)) as connection:

        def seconds(path: str, **fields: Any) -> float:
            started = time.perf_counter()
            body = {"model": MODEL, "max_tokens": 1, **fields}
            connection.request("POST", path, json.dumps(body).encode())
            response = connection.getresponse()
            reply = response.read()
            if response.status != 200:
                raise SystemExit(f"{path} failed: {reply.decode()}")
            return time.perf_counter() - started

        gaps = [
            seconds(CHAT, messages=HELLO) - seconds(COMPLETIONS, prompt=prompt)
            for _ in range(num_pairs)
        ]
    return 1000 * statistics.median(gaps)


def main() -> bool:
    """Run the chosen cases, and say whether all stayed within the bounds."""
    parser = argument_parser(__doc__)
    names = ["chat-overhead", *CASES]
    parser.add_argument(
        "--cases", nargs="+", choices=names, default=names, metavar="CASE", help=" ".join(names)
    )
    parser.add_argument("--real", action="store_true", help="aim at `lora-serve serve`")
    parser.add_argument(
        "--seconds", type=positive, default=60, help="the time limit of a case (default: 60)"
    )
    arguments = parser.parse_args()

    def start() -> Server:
        if arguments.real:
            return LoraServe("--pool-memory", POOL_MEMORY)
        return Server(sys.executable, "-P", API_ALONE, MODEL)

    outcomes = []
    results: dict[str, Any] = {}
    for name in arguments.cases:
        with start() as server:
            if name == "chat-overhead":
                results[name] = chat_overhead_milliseconds(server)
                print(f"A chat takes {results[name]:.2f} ms more than a completion.", flush=True)
            else:
                outcomes.append(run_case(server, name, arguments.seconds))
                results[name] = outcomes[-1]._asdict()
                print(outcomes[-1], flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=2) + "\n")
    return all(outcome.is_within_bounds for outcome in outcomes)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
