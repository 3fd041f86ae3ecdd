"""Keeps validated adapters by digest, so that a later change to a source changes no result."""

import logging
from collections.abc import Callable, Collection
from pathlib import Path

from lora_serve.adapters.canonical import Adapter
from lora_serve.adapters.convert.adapter import convert
from lora_serve.adapters.convert.summing import add_up
from lora_serve.adapters.reader import ValidatedAdapter, read_adapter
from lora_serve.adapters.storage.stored_adapter import StoredAdapter
from lora_serve.adapters.storage.stored_files import StoredFiles
from lora_serve.checkpoint.weights import Weights
from lora_serve.identity import AdapterInfo, Digest

logger = logging.getLogger(__name__)


class AdapterStore(StoredFiles):
    """Adds adapters to the store from trainers' folders, and loads them in canonical form."""

    def __init__(self, location: str) -> None:
        super().__init__(location)
        self._warned: set[Digest] = set()

    def add(
        self,
        folder: Path,
        base: Weights,
        base_folder: Path,
        ignored_settings: Collection[str] = (),
        check: Callable[[ValidatedAdapter], None] | None = None,
    ) -> AdapterInfo:
        """Validate the adapter in `folder` and keep a copy. Adding it again repairs the copy.

        `check` raises for an adapter that the server has no room for. Nothing is stored then.
        """
        validated = read_adapter(Path(folder), base, Path(base_folder), ignored_settings)
        if check:
            check(validated)
        digest = validated.info.digest
        self.write(digest, validated.stored_bytes, validated.tokenizer_archive)
        if validated.warnings and digest not in self._warned:
            self._warned.add(digest)
            for warning in validated.warnings:
                logger.warning("the adapter in %r (%.12s): %s", str(folder), digest, warning)
        return validated.info

    def load(self, info: AdapterInfo, base: Weights) -> Adapter:
        """Read an adapter or a sum. Some tensors may be the base's own, so never write to one."""
        if info.parts:
            return add_up([(self._load(digest, base), scale) for digest, scale in info.parts])
        return self._load(info.digest, base)

    def _load(self, digest: Digest, base: Weights) -> Adapter:
        stored = StoredAdapter.from_bytes(f"the stored adapter {digest}", self.read_tensors(digest))
        return convert(stored, base)
