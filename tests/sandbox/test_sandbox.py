"""Caps, deaths and cancellation, with real processes."""

import os
import signal
import subprocess
import sys
from contextvars import copy_context
from pathlib import Path

import psutil
import pytest

from lora_serve.errors import OverloadedError
from lora_serve.sandbox import sandbox as sandbox_module
from lora_serve.sandbox.process import (
    ForkServer,
    MemoryLimitError,
    ProcessLostError,
    TimeLimitError,
)
from lora_serve.sandbox.sandbox import Job, Sandbox, SandboxSettings, pack
from lora_serve.tenancy import current_tenant
from tests.api.serving import wait_until
from tests.sandbox import work

SERVER = ForkServer()


def new_sandbox(cpu_seconds=0.2, server=SERVER, overflow=None):
    return Sandbox(
        server, SandboxSettings(cpu_seconds=cpu_seconds, memory_bytes=64 << 20), overflow
    )


def start(sandbox, function, *arguments):
    return sandbox.submit(
        Job(pack(function, *arguments), owner="one", subject="the work", param="field")
    )


def process_in(pid_file):
    wait_until(pid_file.exists)
    return psutil.Process(int(pid_file.read_text()))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_one_process_serves_many_jobs_and_waiting_costs_no_cpu_time():
    sandbox = new_sandbox()
    assert (
        start(sandbox, work.pid).result()
        == start(sandbox, work.pid_after, 0.4).result()
        != os.getpid()
    )


def test_the_caps(tmp_path):
    sandbox = new_sandbox()
    with pytest.raises(TimeLimitError, match=r"the work takes more than 0\.2 s") as refusal:
        start(sandbox, work.spin, tmp_path / "pid").result()
    assert refusal.value.param == "field"
    with pytest.raises(MemoryLimitError, match="64 MiB"):
        start(sandbox, work.allocate, 100 << 20).result()
    assert start(sandbox, work.allocate, 40 << 20).result() != start(sandbox, work.pid).result()


def test_a_job_that_runs_out_of_time_gets_a_second_try(tmp_path):
    with pytest.raises(TimeLimitError, match=r"0\.3 s"):
        start(new_sandbox(0.05, overflow=new_sandbox(0.3)), work.spin, tmp_path / "pid").result()


def test_a_backlog_behind_endless_jobs_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(sandbox_module, "MAX_WAIT_SECONDS", 0.1)
    sandbox = new_sandbox(0.5)
    jobs = [start(sandbox, work.spin, tmp_path / "pid") for _ in range(200)]
    kinds = [type(job.future.exception(60)) for job in jobs]
    assert set(kinds) == {TimeLimitError, OverloadedError}
    assert kinds.count(TimeLimitError) < 4


def test_only_the_backlog_of_the_tenant_whose_job_was_endless_is_refused(tmp_path, monkeypatch):
    def start_for(tenant, *call):
        current_tenant.set(tenant)
        return start(sandbox, *call)

    monkeypatch.setattr(sandbox_module, "MAX_WAIT_SECONDS", 0)
    settings = SandboxSettings(cpu_seconds=0.1, memory_bytes=64 << 20, num_processes=1)
    sandbox = Sandbox(SERVER, settings)
    spin = "acme", work.spin, tmp_path / "pid"
    jobs = [copy_context().run(start_for, *call) for call in (spin, spin, ("globex", work.pid))]
    kinds = [type(job.future.exception(60)) for job in jobs]
    assert kinds == [TimeLimitError, OverloadedError, type(None)]


def test_cancelling_ends_the_process_and_drops_what_is_queued(tmp_path):
    sandbox = new_sandbox(600)
    running, queued = (start(sandbox, work.spin, tmp_path / name) for name in ("running", "queued"))
    process = process_in(tmp_path / "running")
    queued.future.cancel()
    running.future.cancel()
    wait_until(lambda: has_ended(process))
    assert start(sandbox, work.pid).result() != process.pid
    assert not (tmp_path / "queued").exists()


def test_only_a_crash_is_blamed_on_the_work():
    with pytest.raises(MemoryLimitError):
        start(new_sandbox(), work.die, signal.SIGSEGV).result()
    with pytest.raises(ProcessLostError, match="status -9"):
        start(new_sandbox(), work.die, signal.SIGKILL).result()
    with pytest.raises(ProcessLostError):
        start(new_sandbox(server=ForkServer("no_such_module")), work.pid).result()


def test_a_killed_process_and_fork_server_are_replaced_unnoticed():
    sandbox = new_sandbox(server=ForkServer())
    child = psutil.Process(start(sandbox, work.pid).result())
    for process in (child.parent(), child):
        process.kill()
        wait_until(lambda process=process: has_ended(process))
    assert start(sandbox, work.pid).result() != child.pid


def test_the_sandbox_dies_with_its_parent(tmp_path):
    script = (
        "import sys; from lora_serve.sandbox.sandbox import *; from tests.sandbox import work;"
        "sandbox = Sandbox(ForkServer(), SandboxSettings(cpu_seconds=60, memory_bytes=1 << 30));"
        "sandbox.submit(Job(pack(work.spin, sys.argv[1]), owner=0, subject='', param='')).result()"
    )
    root = Path(__file__).parents[2]
    with subprocess.Popen([sys.executable, "-c", script, tmp_path / "pid"], cwd=root) as parent:
        try:
            child = process_in(tmp_path / "pid")
            fork_server = child.parent()
            assert fork_server.num_threads() == 1
        finally:
            parent.kill()
    wait_until(lambda: has_ended(child) and has_ended(fork_server))
