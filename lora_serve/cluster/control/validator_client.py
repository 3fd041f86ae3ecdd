"""The controller's line to the process that validates adapters."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from lora_serve.checkpoint.fingerprint import Fingerprint
from lora_serve.cluster.transport.peer import Peer, PeerLostError
from lora_serve.errors import AdapterError, ConfigError
from lora_serve.identity import AdapterInfo
from lora_serve.registry.sources.ingest import PoolRoom
from lora_serve.registry.sources.quota import Allowance
from lora_serve.registry.sources.uploads import Upload

logger = logging.getLogger(__name__)


class ValidatorProcess(Peer, Protocol):
    """A peer with the methods of a `Validator`."""

    def kill(self) -> None: ...


class ValidatorClient:
    """Is the registry's `Validator`, and outlives the processes that do the work.

    All calls share one process. If that dies, any of them may be the cause, or none. So each is
    made once more, alone in a new process, and only a call that ends that one too has failed.
    """

    def __init__(self, start_process: Callable[[], ValidatorProcess]) -> None:
        self._start_process = start_process
        self._shared: ValidatorProcess | None = start_process()
        self._retrying = asyncio.Lock()

    async def add(self, source: str | Path, room: PoolRoom | None) -> AdapterInfo:
        try:
            return await self._call("add", source, room)
        except PeerLostError:
            raise AdapterError(_died_reading(repr(str(source)))) from None

    async def add_upload(
        self, upload: Upload, room: PoolRoom | None, allowance: Allowance | None
    ) -> AdapterInfo:
        try:
            return await self._call("add_upload", upload, room, allowance)
        except PeerLostError:
            raise AdapterError(_died_reading("the upload")) from None

    async def require_fit(self, info: AdapterInfo, room: PoolRoom) -> None:
        try:
            await self._call("require_fit", info, room)
        except PeerLostError:
            raise AdapterError(_died_reading("the stored adapter")) from None

    async def fingerprint_base(self, known: Fingerprint | None) -> Fingerprint:
        try:
            return await self._call("fingerprint_base", known)
        except PeerLostError:
            raise ConfigError(_died_reading("the base model")) from None

    async def _call(self, method: str, *args: object) -> Any:
        if self._shared is None:
            self._shared = self._start_process()
        process = self._shared
        try:
            return await process.call(method, *args)
        except PeerLostError as error:
            if self._shared is process:
                logger.warning("the validator has died (%s), and will be replaced", error)
                self._shared = None
                process.kill()  # in case it is only out of reach
        return await self._call_alone(method, *args)

    async def _call_alone(self, method: str, *args: object) -> Any:
        async with self._retrying:
            process = self._start_process()
            try:
                return await process.call(method, *args)
            finally:
                process.kill()


def _died_reading(what: str) -> str:
    return f"the validator's process died twice while it read {what}; it may have run out of memory"
