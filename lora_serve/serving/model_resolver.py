"""From the names in a request to an adapter and its tokenizer."""

import asyncio
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar
from weakref import WeakValueDictionary

from lora_serve.adapters.sums import weighted_sum
from lora_serve.errors import AdapterError, RequestError
from lora_serve.identity import AdapterInfo, Digest
from lora_serve.serving.service import Service
from lora_serve.text.tokenizer import Tokenizer

K = TypeVar("K")
V = TypeVar("V")

_KEPT_TOKENIZERS = 16
_KEPT_FOLDER_NAMES = 4096


@dataclass(frozen=True, slots=True)
class ResolvedModel:
    label: str
    """What its traffic is counted under."""
    adapter: AdapterInfo | None
    tokenizer: Tokenizer
    max_model_len: int

    @property
    def digest(self) -> Digest | None:
        return self.adapter.digest if self.adapter else None

    async def encode(self, text: str, param: str, *, add_special_tokens: bool) -> Sequence[int]:
        """A text that cannot fit the context is refused without the seconds that tokenising it would take."""
        if len(text) > self.max_model_len * self.tokenizer.max_token_length:
            context = f"the context holds {self.max_model_len} tokens"
            raise RequestError(f"{context}, but the prompt has {len(text)} characters", param)
        return await self.tokenizer.encode_async(text, param, add_special_tokens=add_special_tokens)


@dataclass
class _Load:
    """Lets a burst of first requests read a tokenizer once. If the reader hangs up, the next takes over."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    error: AdapterError | None = None


class ModelResolver:
    def __init__(self, service: Service, tokenizer: Tokenizer, base_name: str) -> None:
        self.base_name = base_name
        self._service = service
        self._tokenizer = tokenizer
        self._folders: OrderedDict[Digest, Path] = OrderedDict()
        self._own_tokenizers: OrderedDict[Path, Tokenizer] = OrderedDict()
        self._loads: WeakValueDictionary[Path, _Load] = WeakValueDictionary()

    async def find(self, name: str | None) -> ResolvedModel:
        """No name means the base model."""
        if not name or name == self.base_name:
            return await self._target(self.base_name, None)
        adapter = await self._service.resolve(name)
        return await self._target(adapter.name, adapter.info)

    async def find_sum(self, scales: Sequence[tuple[str, float]], param: str) -> ResolvedModel:
        if any(name == self.base_name for name, _ in scales):
            raise RequestError(
                f"{param} must name adapters, and {self.base_name!r} is the base model", param
            )
        parts = [((await self._service.resolve(name)).info, scale) for name, scale in scales]
        return await self._target("(sum)", weighted_sum(parts))

    async def _target(self, label: str, adapter: AdapterInfo | None) -> ResolvedModel:
        tokenizer = self._tokenizer
        if adapter and adapter.has_tokenizer:
            tokenizer = await self._own_tokenizer(adapter)
        return ResolvedModel(label, adapter, tokenizer, self._service.limits.max_model_len)

    async def _own_tokenizer(self, adapter: AdapterInfo) -> Tokenizer:
        """Adapters that were saved with the same tokenizer files share one."""
        folder = self._folders.get(adapter.digest) or await self._service.tokenizer_folder(adapter)
        _keep(self._folders, adapter.digest, folder, _KEPT_FOLDER_NAMES)
        load = self._loads.setdefault(folder, _Load())
        async with load.lock:
            if load.error:
                raise AdapterError(str(load.error), "model")
            try:
                tokenizer = self._own_tokenizers.get(
                    folder
                ) or await self._tokenizer.of_adapter_async(folder)
            except AdapterError as error:
                load.error = error
                del self._loads[folder]  # later requests try again
                raise
            _keep(self._own_tokenizers, folder, tokenizer, _KEPT_TOKENIZERS)
        return tokenizer


def _keep(cache: OrderedDict[K, V], key: K, value: V, capacity: int) -> None:
    cache[key] = value
    cache.move_to_end(key)
    if len(cache) > capacity:
        cache.popitem(last=False)
