"""Packed adapters in host memory, between the store and the pool."""

import threading
from collections import OrderedDict

from lora_serve.identity import Digest
from lora_serve.model.lora.packing import Packed


class HostCache:
    """Drops the least recently used once it is over `limit` bytes, but always keeps the latest."""

    def __init__(self, limit: int) -> None:
        self.bytes = 0
        self._limit = limit
        self._packed: OrderedDict[Digest, Packed] = OrderedDict()
        self._lock = threading.RLock()

    def get(self, digest: Digest) -> Packed | None:
        with self._lock:
            if digest in self._packed:
                self._packed.move_to_end(digest)
            return self._packed.get(digest)

    def put(self, digest: Digest, packed: Packed) -> None:
        with self._lock:
            self.discard(digest)
            self._packed[digest] = packed
            self.bytes += len(packed.image.bytes)
            while self.bytes > self._limit and len(self._packed) > 1:
                self.discard(next(iter(self._packed)))

    def discard(self, digest: Digest) -> None:
        with self._lock:
            if packed := self._packed.pop(digest, None):
                self.bytes -= len(packed.image.bytes)
