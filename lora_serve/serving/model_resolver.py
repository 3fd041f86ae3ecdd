"""From the names in a request to an adapter and its tokenizer."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakValueDictionary

from cachetools import LRUCache

from lora_serve.adapters.sums import weighted_sum
from lora_serve.errors import AdapterError, ContextLengthError, RequestError
from lora_serve.identity import AdapterInfo, Digest
from lora_serve.serving import limits
from lora_serve.serving.chat_renderer import ChatRenderer, ParserNames
from lora_serve.serving.inputs import AdapterSum, ModelRef, RequestInfo
from lora_serve.serving.metering.request_metrics import SUMS
from lora_serve.serving.model_names import ModelNames
from lora_serve.serving.service import Service
from lora_serve.serving.tenants.tenant import Tenant
from lora_serve.text.tokenizer import Tokenizer

_PREDICTED_CHARACTERS_PER_TOKEN = 8
"""About twice the usual number."""
_NUM_KEPT_TOKENIZERS = 16
_NUM_KEPT_FOLDER_NAMES = 4096


@dataclass(frozen=True, slots=True)
class ResolvedModel:
    """The adapter that a request runs with, or None for the base model, and its tokenizer."""

    label: str
    """The name that the metrics count it under."""
    adapter: AdapterInfo | None
    tokenizer: Tokenizer
    max_model_len: int
    chat: ChatRenderer

    async def encode(self, text: str, param: str, *, add_special_tokens: bool) -> Sequence[int]:
        """Tokenise a prompt. One that cannot fit is refused first, which can save seconds."""
        if len(text) > self.max_model_len * self.tokenizer.vocabulary.max_token_length:
            raise ContextLengthError.of_prompt(self.max_model_len, f"{len(text)} characters", param)
        return await self.tokenizer.encode_async(text, param, add_special_tokens=add_special_tokens)

    async def encode_any_length(
        self, text: str, param: str, *, add_special_tokens: bool
    ) -> Sequence[int]:
        """Tokenise a text that need not fit the context."""
        if len(text) > limits.MAX_TOKENIZE_LENGTH:
            raise RequestError(f"the text is over {limits.MAX_TOKENIZE_LENGTH} characters", param)
        return await self.tokenizer.encode_async(text, param, add_special_tokens=add_special_tokens)

    async def encode_prediction(self, text: str) -> Sequence[int]:
        """Tokenise about as much of a prediction as the context can hold."""
        if not text:
            return ()
        usable = text[: self.max_model_len * _PREDICTED_CHARACTERS_PER_TOKEN]
        return await self.tokenizer.encode_async(usable, "prediction", add_special_tokens=False)


@dataclass
class _TokenizerLoad:
    """Lets a burst of first requests load a tokenizer once, and share the failure if it fails.

    If the client of the request that loads it hangs up, the next request takes over.
    """

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    error: AdapterError | None = None


class ModelResolver:
    """Looks up a request's model, and keeps the adapters' own tokenizers that were used last."""

    def __init__(
        self,
        service: Service,
        base_tokenizer: Tokenizer,
        base_name: str,
        parsers: ParserNames = ParserNames(),  # noqa: B008 (it is immutable)
    ) -> None:
        self._parsers = parsers
        self._service = service
        self._base_tokenizer = base_tokenizer
        self._base_name = base_name
        self._names = ModelNames(service, base_name)
        self._folders: LRUCache[Digest, Path] = LRUCache(_NUM_KEPT_FOLDER_NAMES)
        self._own_tokenizers: LRUCache[Path, Tokenizer] = LRUCache(_NUM_KEPT_TOKENIZERS)
        self._loads: WeakValueDictionary[Path, _TokenizerLoad] = WeakValueDictionary()

    async def resolve(self, choice: ModelRef, info: RequestInfo, user: str = "") -> ResolvedModel:
        """Return what the names stand for now. A later change to one of them changes nothing.

        The request's record gets the digest, which its reply's header and its log line then show.
        """
        record = info.record
        record.model = SUMS if isinstance(choice, AdapterSum) else choice or self._base_name
        began_at = time.monotonic()
        if isinstance(choice, AdapterSum):
            label, adapter = SUMS, await self._sum(choice, info.tenant, user)
        else:
            label, adapter = await self._names.choose(choice, info.tenant, user)
        record.digest = adapter.digest if adapter else None
        model = await self._with_tokenizer(label, adapter)
        record.resolve_seconds = time.monotonic() - began_at
        return model

    async def _sum(self, choice: AdapterSum, tenant: Tenant, user: str) -> AdapterInfo | None:
        if any(name == self._base_name for name, _ in choice.scales):
            raise RequestError(
                f"{choice.param} must name adapters, and {self._base_name!r} is the base model",
                choice.param,
            )
        parts = []
        for name, scale in choice.scales:
            _, adapter = await self._names.choose(name, tenant, user)
            if adapter:  # a route may lead to the base model, whose update is zero
                parts.append((adapter, scale))
        return weighted_sum(parts) if parts else None

    async def _with_tokenizer(self, label: str, adapter: AdapterInfo | None) -> ResolvedModel:
        tokenizer = self._base_tokenizer
        if adapter and adapter.has_tokenizer:
            tokenizer = await self._own_tokenizer(adapter)
        chat = ChatRenderer(tokenizer, adapter.digest if adapter else None, self._parsers)
        return ResolvedModel(label, adapter, tokenizer, self._service.limits.max_model_len, chat)

    async def _own_tokenizer(self, adapter: AdapterInfo) -> Tokenizer:
        """Return an adapter's tokenizer. Adapters with the same tokenizer files share one."""
        folder = self._folders.get(adapter.digest)
        if folder is None:
            folder = await self._service.tokenizer_folder(adapter)
            self._folders[adapter.digest] = folder

        load = self._loads.setdefault(folder, _TokenizerLoad())
        async with load.lock:
            if load.error:
                raise AdapterError(str(load.error), "model")
            if folder in self._own_tokenizers:
                return self._own_tokenizers[folder]
            try:
                tokenizer = await self._base_tokenizer.of_adapter_async(folder)
            except AdapterError as error:
                load.error = error
                del self._loads[folder]  # Later requests try again.
                raise
            self._own_tokenizers[folder] = tokenizer
            return tokenizer
