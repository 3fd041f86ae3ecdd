"""Removes the temporary state directory of an application that no launcher watches over.

The controller cannot do that itself: when Serve stops it, replicas may still be draining, or a
successor may be on its way. So it starts this file as a script.
"""

import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

_CHECK_SECONDS = 1
_UNOWNED_SECONDS = 180
"""Longer than a drain, and than the start of a controller."""


def remove_when_unused(state_dir: str, heartbeat_file: str, raylet_name: str) -> None:
    """Start a process that removes the directory once this node's Ray or the application ends."""
    parents = psutil.Process().parents()
    raylet = next((parent for parent in parents if parent.name() == raylet_name), None)
    if raylet:
        command = [sys.executable, "-P", __file__, state_dir, heartbeat_file, str(raylet.pid)]
        quiet = subprocess.DEVNULL
        subprocess.run(command, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True)


def _wait_until_unused(heartbeat: Path, raylet: psutil.Process) -> None:
    """Wait until the raylet has gone, or the heartbeat file has been missing for a long time.

    Only a controller that Serve stops in good order removes that file.
    """
    unowned_seconds = 0
    with suppress(psutil.NoSuchProcess):
        while raylet.status() != psutil.STATUS_ZOMBIE and unowned_seconds < _UNOWNED_SECONDS:
            time.sleep(_CHECK_SECONDS)
            unowned_seconds = 0 if heartbeat.exists() else unowned_seconds + _CHECK_SECONDS


if __name__ == "__main__":
    folder, heartbeat_name, raylet_pid = sys.argv[1:]
    watched = psutil.Process(int(raylet_pid))
    # Ray kills a worker's children when the worker exits, so this goes on as a grandchild.
    if os.fork() == 0:
        _wait_until_unused(Path(folder, heartbeat_name), watched)
        shutil.rmtree(folder, ignore_errors=True)
