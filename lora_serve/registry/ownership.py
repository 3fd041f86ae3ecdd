"""Decides which controller may write to a state directory.

    owner.json   the app that owns the directory, and its current controller
    epoch        how many controllers it has had
    heartbeat    rewritten every few seconds while the owner lives, and removed when it leaves

Another controller of the same app takes over at once, since Serve starts it before the last has
stopped. Another app must first see the heartbeat stand still. That needs neither locks nor clocks
that agree, so it works on object stores too, and a server that was killed locks nobody out.
"""

import os
import socket
import time
import uuid

from pydantic import BaseModel, ValidationError

from lora_serve.adapters.storage.filesystem import Storage
from lora_serve.errors import ConfigError, UnavailableError

HEARTBEAT_SECONDS = 2.5
LEASE_SECONDS = 10.0
"""An owner whose heartbeat stands still for this long is taken to be dead."""
HEARTBEAT_FILE = "heartbeat"
_OWNER_FILE = "owner.json"
_EPOCH_FILE = "epoch"


class _Owner(BaseModel, frozen=True):
    """The contents of `owner.json`."""

    format: int = 1
    app: str
    controller: str
    process: str
    """Where the controller runs, for the message that another server gets."""


def has_had_controller(state_dir: str) -> bool:
    return Storage(state_dir).read(_EPOCH_FILE) is not None


class Ownership:
    """One controller's lease on a state directory. Every method blocks."""

    def __init__(self, storage: Storage, app: str) -> None:
        """`app` is the same for all controllers of one Serve application on one Ray cluster."""
        self.epoch = 0
        self._storage = storage
        process = f"process {os.getpid()} on {socket.gethostname()}"
        self._own = _Owner(app=app, controller=uuid.uuid4().hex, process=process)

    def has_had_owner(self) -> bool:
        return self._storage.read(_OWNER_FILE) is not None

    def claim(self) -> None:
        """Become the owner, so that no earlier controller can write, unless another app is live."""
        owner = self._read_owner()
        is_own_app = owner is not None and owner.app == self._own.app
        if not is_own_app and self._has_heartbeat():
            where = f" ({owner.process})" if owner else ""
            raise ConfigError(
                f"the state directory {self._storage.location} is in use by another server"
                f"{where}; stop that one, or give this one its own state_dir"
            )
        self.epoch = self._read_epoch() + 1
        self._beat()
        self._storage.write(_OWNER_FILE, self._own.model_dump_json().encode())
        self._storage.write(_EPOCH_FILE, str(self.epoch).encode())

    def require(self) -> None:
        """Raise unless this controller is still the owner."""
        owner = self._read_owner()
        if owner is None:
            raise UnavailableError(
                f"{self._storage.location}/{_OWNER_FILE} is missing or damaged; "
                "if its storage is not just away for a while, restart the server"
            )
        if owner != self._own or self._read_epoch() != self.epoch:
            raise UnavailableError("a newer controller has taken over the state directory")

    def renew(self) -> None:
        self.require()
        self._beat()

    def release(self) -> None:
        """Give up the lease, so that the next server starts without waiting."""
        self.require()
        self._storage.remove(HEARTBEAT_FILE)

    def is_abandoned(self) -> bool:
        """Whether another controller took the directory over, and has since gone."""
        owner = self._read_owner()
        return owner is not None and owner != self._own and not self._has_heartbeat()

    def _beat(self) -> None:
        self._storage.write(HEARTBEAT_FILE, uuid.uuid4().hex.encode())

    def _has_heartbeat(self) -> bool:
        """Watch the heartbeat until it changes, goes, or has stood still for a lease."""
        first = self._storage.read(HEARTBEAT_FILE)
        latest = first
        deadline = time.monotonic() + LEASE_SECONDS
        while latest is not None and latest == first and time.monotonic() < deadline:
            time.sleep(LEASE_SECONDS / 40)
            latest = self._storage.read(HEARTBEAT_FILE)
        return latest is not None and latest != first

    def _read_owner(self) -> _Owner | None:
        try:
            return _Owner.model_validate_json(self._storage.read(_OWNER_FILE) or b"")
        except ValidationError:
            return None

    def _read_epoch(self) -> int:
        try:
            return int(self._storage.read(_EPOCH_FILE) or 0)
        except ValueError:
            raise ConfigError(
                f"{self._storage.location}/{_EPOCH_FILE} is damaged: it must hold a number; "
                "delete it and start the server again, which loses nothing"
            ) from None
