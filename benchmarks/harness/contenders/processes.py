"""Pausing, measuring and ending a process that we started, with all that it started."""

import contextlib
import signal
from collections.abc import Iterable
from pathlib import Path

import psutil

MIB = 2**20


def family(pid: int) -> list[psutil.Process]:
    """Return a process and all its descendants, or nothing if it has ended."""
    try:
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def signal_all(processes: Iterable[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def peak_bytes() -> int:
    """Return the most that this program has held. `ru_maxrss` would start at its parent's peak."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def resident_beyond(process: psutil.Process, pool_bytes: int) -> int:
    """Count a worker's resident bytes outside its pool, whose untouched pages are not resident."""
    mappings = process.memory_maps(grouped=False)
    pools = [mapping for mapping in mappings if mapping.size >= pool_bytes and "w" in mapping.perms]
    if not pools:
        raise LookupError(f"process {process.pid} has no mapping large enough to be its pool")
    pool = min(pools, key=lambda mapping: mapping.size)
    # The kernel merges neighbouring mappings. Assume the worst: that those are all resident.
    in_pool = max(0, pool.rss - (pool.size - pool_bytes))
    return sum(mapping.rss for mapping in mappings) - in_pool
