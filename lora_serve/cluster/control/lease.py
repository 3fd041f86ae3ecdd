"""Keeps the controller's lease on the state directory."""

import logging
import os
import threading
from contextlib import suppress

from lora_serve.errors import LoraServeError
from lora_serve.registry.ownership import HEARTBEAT_SECONDS, Ownership

logger = logging.getLogger(__name__)


class LeaseKeeper:
    """Renews the lease from its own thread, so that no busy loop or thread pool lets it lapse."""

    def __init__(self, ownership: Ownership) -> None:
        self._ownership = ownership
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="lease", daemon=True)
        self._thread.start()

    def release(self) -> None:
        """Stop renewing the lease, and give it up."""
        self._stopped.set()
        self._thread.join(HEARTBEAT_SECONDS)
        with suppress(LoraServeError):  # it has a new owner, or will lapse by itself
            self._ownership.release()

    def _run(self) -> None:
        last_failure = ""
        while not self._stopped.wait(HEARTBEAT_SECONDS):
            try:
                self._ownership.renew()
                last_failure = ""
            except LoraServeError as error:
                if str(error) != last_failure:
                    logger.warning("the adapters cannot be changed for now: %s", error)
                last_failure = str(error)
                self._restart_if_abandoned()

    def _restart_if_abandoned(self) -> None:
        """Exit, so that Serve starts a controller which reads what the other owner left."""
        with suppress(LoraServeError):
            if self._ownership.is_abandoned() and not self._stopped.is_set():
                logger.warning("the controller restarts, to take the state directory back")
                os._exit(1)
