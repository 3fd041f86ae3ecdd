"""From the names in a request to an adapter and its tokenizer."""

import asyncio
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from lora_serve.adapters.sums import weighted_sum
from lora_serve.api.service import Service
from lora_serve.errors import AdapterError, ConfigError, RequestError
from lora_serve.identity import AdapterInfo, Digest
from lora_serve.text.tokenizer import Tokenizer

_KEPT_TOKENIZERS = 16


@dataclass(frozen=True, slots=True)
class Target:
    label: str
    """What its traffic is counted under."""
    adapter: AdapterInfo | None
    tokenizer: Tokenizer
    max_model_len: int

    def encode(self, text: str, param: str, *, add_special_tokens: bool) -> list[int]:
        """A text that cannot fit the context is refused without the seconds that tokenising it would take."""
        if len(text) > self.max_model_len * self.tokenizer.longest_token:
            context = f"the context holds {self.max_model_len} tokens"
            raise RequestError(f"{context}, but the prompt has {len(text)} characters", param)
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)


class Catalog:
    def __init__(self, service: Service, tokenizer: Tokenizer, base_name: str) -> None:
        self.base_name = base_name
        self._service = service
        self._tokenizer = tokenizer
        self._own_tokenizers: OrderedDict[Digest, asyncio.Future[Tokenizer]] = OrderedDict()

    async def find(self, name: str | None) -> Target:
        """No name means the base model."""
        if not name or name == self.base_name:
            return await self._target(self.base_name, None)
        return await self._target(name, await self._service.resolve(name))

    async def find_sum(self, scales: Sequence[tuple[str, float]], param: str) -> Target:
        if any(name == self.base_name for name, _ in scales):
            raise RequestError(f"{param} must name adapters, and {self.base_name!r} is the base model", param)
        parts = [(await self._service.resolve(name), scale) for name, scale in scales]
        return await self._target("(sum)", weighted_sum(parts))

    async def _target(self, label: str, adapter: AdapterInfo | None) -> Target:
        tokenizer = self._tokenizer
        if adapter and adapter.has_tokenizer:
            tokenizer = await self._own_tokenizer(adapter)
        return Target(label, adapter, tokenizer, self._service.limits.max_model_len)

    async def _own_tokenizer(self, adapter: AdapterInfo) -> Tokenizer:
        kept, digest = self._own_tokenizers, adapter.digest
        if digest not in kept:
            folder = await self._service.tokenizer_folder(adapter)
            if digest not in kept:  # a burst of first requests reads it once
                kept[digest] = asyncio.get_running_loop().run_in_executor(None, Tokenizer, folder)
        kept.move_to_end(digest)
        if len(kept) > _KEPT_TOKENIZERS:
            kept.popitem(last=False)
        try:
            return await asyncio.shield(kept[digest])
        except ConfigError as error:
            kept.pop(digest, None)
            raise AdapterError(str(error), "model") from None
