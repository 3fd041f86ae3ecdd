"""Keeps the Kubernetes manifests' cluster, as real Ray nodes on loopback, under traffic and faults.

Two tenants stream from a hybrid model in 4 bits, hang up, push and route. Meanwhile processes are
killed and frozen, nodes are lost and drained, a setting rolls, and the replicas scale to zero.
Damaged files, endless templates and oversized requests are mixed in.

The soak passes if no token is wrong, no request hangs, nothing fails unless the fault under way
allows it, and memory stays flat. The right tokens are those that the same server gave for each
request alone, before the trouble began.

A restart would hide a leak. So all faults take turns for a third of the time, and at least once
each. For the other two thirds, memory is watched, and the faults spare the head and the oldest pod.
"""

import itertools
import math
import random
import re
import statistics
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
from harness.kuberay.cluster import RayService
from harness.pairs import Result
from harness.script import Report, argument_parser, positive
from harness.stress.faults import Fault, Faults
from harness.stress.subject import Subject, running_subject
from harness.stress.traffic import Tenants
from harness.stress.troubles import Troubles, WrongReplyError

NUM_CLIENTS = 8
CHANGE_SECONDS = 5
TROUBLE_SECONDS = 5
CALM_SECONDS = 15
"""The pause between the recovery from one fault and the next."""
NUM_MEMORY_SAMPLES = 60
MAX_MEMORY_GROWTH = 1.1
BAD_OUTCOMES = ("wrong", "hung", "failed")


@dataclass
class Spell:
    """The time from a fault to the cluster's recovery."""

    fault: Fault
    since: float
    until: float = math.inf


class Soak:
    """The threads and the tally of one soak."""

    def __init__(self, subject: Subject) -> None:
        self.outcomes: Counter[str] = Counter()
        self.spells: list[Spell] = []
        self.memory: defaultdict[str, list[int]] = defaultdict(list)
        self._subject = subject
        self._tenants = Tenants(subject)
        self._troubles = Troubles(subject)
        self._faults = Faults(subject, self._without_traffic)
        self._threads: list[threading.Thread] = []
        self._is_over = threading.Event()
        self._has_traffic = True
        self._counting = threading.Lock()

    def run(self, seconds: int) -> None:
        self._tenants.learn_answers()
        self._tenants.load()
        changes = self._tenants.changes()
        troubles = self._troubles.in_turn()
        for _ in range(NUM_CLIENTS):
            self._repeat(self._ask, pause_seconds=0.25)
        self._repeat(lambda: self._attempt(next(changes)), CHANGE_SECONDS)
        self._repeat(lambda: self._attempt(next(troubles)), TROUBLE_SECONDS)
        try:
            all_faults = self._faults.restarting + self._faults.sparing
            self._inflict_in_turn(all_faults, seconds / 3, at_least=len(all_faults))
            self._repeat(self._sample_memory, seconds * 2 / 3 / NUM_MEMORY_SAMPLES)
            self._inflict_in_turn(self._faults.sparing, seconds * 2 / 3, at_least=1)
        finally:
            self._is_over.set()
        for thread in self._threads:
            thread.join()

    def _inflict_in_turn(self, faults: list[Fault], seconds: float, at_least: int) -> None:
        deadline = time.perf_counter() + seconds
        for count, fault in enumerate(itertools.cycle(faults)):
            if count >= at_least and time.perf_counter() > deadline:
                return
            time.sleep(CALM_SECONDS)
            spell = Spell(fault, since=time.perf_counter())
            self.spells.append(spell)
            print(f"{time.strftime('%X')} {fault.name.capitalize()}", flush=True)
            fault.inflict()
            self._subject.wait_for_replicas()
            spell.until = time.perf_counter()
            print(f"  Over in {spell.until - spell.since:.0f} s: {dict(self.outcomes)}", flush=True)

    def _repeat(self, work: Callable[[], None], pause_seconds: float) -> None:
        """Do `work` again and again in a thread, with pauses of about this length."""

        def keep_working() -> None:
            while not self._is_over.wait(pause_seconds * random.uniform(0.5, 1.5)):
                try:
                    if self._has_traffic:
                        work()
                except Exception as error:  # The soak must not pass with a thread less.
                    self._count("failed", repr(error))

        thread = threading.Thread(target=keep_working, daemon=True)
        self._threads.append(thread)
        thread.start()

    @contextmanager
    def _without_traffic(self) -> Iterator[None]:
        self._has_traffic = False
        yield
        self._has_traffic = True

    def _ask(self) -> None:
        outcome, reply = self._tenants.ask()
        faults = self._faults_between(reply.sent, reply.ended)
        if outcome == "failed" and any(fault.may_fail_streams for fault in faults):
            outcome = "stream failed, as its fault allows"
        self._count(outcome, f"{reply.call.model}: {reply.error or reply.token_ids}")

    def _attempt(self, work: Callable[[], None]) -> None:
        """Make a change or a trouble. Under a fault it may fail, but it may not be refused."""
        started = time.perf_counter()
        try:
            work()
            self._count(work.__name__.replace("_", " "))
        except WrongReplyError as error:
            self._count("wrong", f"{work.__name__}: {error}")
        except httpx.TimeoutException:
            self._count("hung", work.__name__)
        except (httpx.HTTPError, OSError) as error:
            reply = error.response if isinstance(error, httpx.HTTPStatusError) else None
            is_refused = reply is not None and reply.is_client_error
            if self._faults_between(started, time.perf_counter()) and not is_refused:
                self._count("call failed under a fault")
            else:
                self._count("failed", f"{work.__name__}: {reply.text if reply else error!r}")

    def _faults_between(self, start: float, end: float) -> list[Fault]:
        return [spell.fault for spell in self.spells if spell.since <= end and start <= spell.until]

    def _count(self, outcome: str, details: str = "") -> None:
        with self._counting:
            self.outcomes[outcome] += 1
        if outcome in BAD_OUTCOMES:
            print(f"{time.strftime('%X')} {outcome}: {details}", flush=True)

    def _sample_memory(self) -> None:
        for title, processes in watched_processes(self._subject.service).items():
            with suppress(psutil.NoSuchProcess):
                infos = [process.memory_info() for process in processes]
                self.memory[title].append(sum(info.rss - info.shared for info in infos))


def watched_processes(service: RayService) -> dict[str, list[psutil.Process]]:
    head = service.head
    oldest = service.workers[0]
    return {
        "ingresses": head.actors("Ingress"),
        "controller": head.actors("Controller"),
        "oldest replica": oldest.actors("Replica"),
        "oldest worker": oldest.actors("WorkerActor"),
        "whole head": head.processes(),
    }


def late_growth(samples: list[int]) -> float:
    """Compare the last third of the samples with the middle third. Caches fill during the first."""
    third = len(samples) // 3
    return statistics.median(samples[-third:]) / statistics.median(samples[third:-third])


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument(
        "--seconds", type=positive, default=3600, help="how long to run at least (default: 3600)"
    )
    parser.add_argument("--logs", type=Path, help="keep the pods' output in this folder")
    args = parser.parse_args()

    report = Report(args.json)
    with ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        logs = args.logs or scratch
        logs.mkdir(parents=True, exist_ok=True)
        subject = cleanup.enter_context(running_subject(scratch, logs))
        soak = Soak(subject)
        started = time.perf_counter()
        soak.run(args.seconds)
        seconds = round(time.perf_counter() - started)
        num_moved = len(re.findall(r" replica=\w+,\w+", subject.service.head.log))

    faults = Counter(spell.fault.name for spell in soak.spells)
    print(f"{seconds} s. Faults: {dict(faults)}. Outcomes: {dict(soak.outcomes)}")
    report.note(seconds=seconds, faults=faults, outcomes=soak.outcomes, memory_bytes=soak.memory)
    report.add(Result("Right", [soak.outcomes["right"]], at_least=1, unit="requests"))
    report.add(Result("Moved to another replica", [num_moved], at_least=1, unit="requests"))
    for outcome in BAD_OUTCOMES:
        report.add(
            Result(outcome.capitalize(), [soak.outcomes[outcome]], at_most=0, unit="requests")
        )
    for processes, samples in soak.memory.items():
        title = f"Memory of the {processes}, late against midway"
        report.add(Result(title, [late_growth(samples)], at_most=MAX_MEMORY_GROWTH))
    raise SystemExit(0 if report.finish() else 1)


if __name__ == "__main__":
    main()
