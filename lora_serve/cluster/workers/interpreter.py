"""Settings of Python itself, for the processes that a step passes through."""

import gc
import sys

SWITCH_INTERVAL_SECONDS = 0.0002
"""How long a step waits to get the GIL back from another thread. Python's default is 5 ms.

A worker's step gives up the GIL at every kernel, and competes with adapter loads. A replica's gives
it up at every socket call, and competes with Serve's event loop.
"""
REPLICA_GC_THRESHOLD = 20_000
"""New objects between collections. A large step makes more than Python's default of 700."""


def tune_worker() -> None:
    """Call this once start-up has ended. A collection of all that it made would outlast steps."""
    sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
    gc.freeze()


def tune_replica() -> None:
    tune_worker()
    gc.set_threshold(REPLICA_GC_THRESHOLD)
