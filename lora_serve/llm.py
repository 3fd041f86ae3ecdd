"""The engine in the caller's own process, without Ray."""

import os
import tempfile
import weakref
from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Self, TypeVar

from lora_serve.adapters.sources import fetch, fingerprint
from lora_serve.adapters.store import AdapterStore
from lora_serve.adapters.sums import weighted_sum
from lora_serve.checkpoint.locate import BaseModel
from lora_serve.checkpoint.weights import Checkpoint
from lora_serve.config import EngineConfig
from lora_serve.engine.admission import ModelLimits, admit
from lora_serve.engine.capacity import Capacity
from lora_serve.engine.executor import Executor
from lora_serve.engine.grammar import Guide
from lora_serve.engine.loop import Engine
from lora_serve.engine.mailboxes import Mailboxes
from lora_serve.engine.request import Output, Request, SamplingParams
from lora_serve.errors import RequestError
from lora_serve.identity import AdapterInfo
from lora_serve.model.collective import Alone
from lora_serve.model.settings import choose_device
from lora_serve.model.shard import Shard
from lora_serve.text.completion import Completion, extend
from lora_serve.text.detokenizer import Detokenizer
from lora_serve.text.tokenizer import Json, Tokenizer

__all__ = ["LLM", "Completion"]

T = TypeVar("T")
Prompt = str | Sequence[int]
Source = str | os.PathLike[str]
AdapterChoice = Source | Mapping[Source, float] | None
"""A folder, Hub repository or URL; several with their scales, for a weighted sum; or None for the base."""


class LLM:
    """Takes the engine's options as keywords, as in `LLM("org/name", dtype="float32")`.

    Prompts run in one batch whatever their adapters, also when several threads call at once.
    """

    def __init__(self, model: Source, **options: Any) -> None:
        config = EngineConfig.parse({"model": os.fspath(model), **options})
        base = BaseModel.find(config.model)
        self._limits = ModelLimits.of(base.spec, config.context_length(base.spec))
        self._folder = base.folder(weights=True)
        self._checkpoint = Checkpoint(self._folder, base.spec)
        scratch = tempfile.TemporaryDirectory(prefix="lora-serve-")
        self._store = AdapterStore(scratch.name)
        self._known: dict[str, tuple[Hashable, AdapterInfo]] = {}
        self._folder_of = partial(_tokenizer_folder, self._store, self._folder)
        self._tokenizer_in = lru_cache(maxsize=8)(Tokenizer)
        self._mailboxes = mailboxes = Mailboxes()
        guide = partial(Guide, vocab_size=base.spec.vocab_size, folders=self._folder_of)
        self._engine = Engine(*self._start_shards(config), guide, mailboxes.deliver, mailboxes.close)
        self._finalizer = weakref.finalize(self, _shut_down, self._engine, mailboxes, scratch)

    def generate(
        self,
        prompts: str | Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        adapter: AdapterChoice | list[AdapterChoice] = None,
    ) -> list[Completion]:
        """Continue texts or lists of ids. `params` and `adapter` are one for all, or lists of one each."""
        prompts = [prompts] if isinstance(prompts, str) else prompts
        if any(isinstance(prompt, int) for prompt in prompts):
            raise RequestError("give token ids as a list for each prompt, as in [[1, 2, 3]]", "prompts")
        adapters = self._resolve_each(adapter, len(prompts))
        pairs = zip(prompts, adapters, strict=True)
        ids = [self._tokenizer(info).encode(text) if isinstance(text, str) else text for text, info in pairs]
        return self._run(ids, params, adapters)

    def chat(
        self,
        conversations: Sequence[Json] | Sequence[Sequence[Json]],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        adapter: AdapterChoice | list[AdapterChoice] = None,
    ) -> list[Completion]:
        """Reply to a list of `{"role": ..., "content": ...}` messages, or to each of several such lists."""
        is_one = conversations and isinstance(conversations[0], Mapping)
        chats: Any = [conversations] if is_one else conversations
        adapters = self._resolve_each(adapter, len(chats))
        pairs = zip(chats, adapters, strict=True)
        return self._run([self._tokenizer(info).encode_chat(chat) for chat, info in pairs], params, adapters)

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start_shards(self, config: EngineConfig) -> tuple[Executor, Capacity]:
        open_weights = partial(Checkpoint, self._folder, self._checkpoint.spec)
        shard = Shard(config, open_weights, self._store, Alone(), choose_device(config))
        shard.warm_up()
        return shard, shard.capacity

    def _run(
        self,
        prompts: Sequence[Sequence[int]],
        params: SamplingParams | Sequence[SamplingParams] | None,
        adapters: list[AdapterInfo | None],
    ) -> list[Completion]:
        all_params = _one_each(params or SamplingParams(), len(prompts), "params")
        each = zip(prompts, all_params, adapters, strict=True)
        requests = [admit(prompt, settings, adapter, self._limits) for prompt, settings, adapter in each]
        completions = {request.id: Completion(request.prompt) for request in requests}
        unfinished = {request.id: self._detokenizer(request) for request in requests}
        outputs: SimpleQueue[Output] = SimpleQueue()
        with self._mailboxes.listen(list(completions), outputs.put):
            self._engine.submit(*requests)
            try:
                while unfinished:
                    if (output := outputs.get()).request_id not in unfinished:
                        continue  # it ran on past a stop string
                    if output.error:
                        raise output.error
                    extend(completions[output.request_id], output, unfinished[output.request_id])
                    if completions[output.request_id].finish_reason:
                        del unfinished[output.request_id]
                        self._engine.cancel(output.request_id)
            finally:
                for request_id in unfinished:
                    self._engine.cancel(request_id)
        return list(completions.values())

    def _resolve_each(
        self, adapter: AdapterChoice | list[AdapterChoice], count: int
    ) -> list[AdapterInfo | None]:
        self._mailboxes.require_open()
        return [self._resolve(choice) for choice in _one_each(adapter, count, "adapter")]

    def _resolve(self, choice: AdapterChoice) -> AdapterInfo | None:
        if isinstance(choice, Mapping):
            return weighted_sum([(self._read(source), scale) for source, scale in choice.items()])
        return None if choice is None else self._read(choice)

    def _read(self, source: Source) -> AdapterInfo:
        """A folder is read again once its files change."""
        path = os.fspath(source)
        state = fingerprint(Path(path).expanduser())
        if path not in self._known or self._known[path][0] != state:
            with fetch(path) as folder:
                self._known[path] = state, self._store.add(folder, self._checkpoint, self._folder)
        return self._known[path][1]

    def _tokenizer(self, adapter: AdapterInfo | None) -> Tokenizer:
        return self._tokenizer_in(self._folder_of(adapter if adapter and adapter.has_tokenizer else None))

    def _detokenizer(self, request: Request) -> Detokenizer:
        return Detokenizer(self._tokenizer(request.adapter), request.prompt, request.params.stop)


def _tokenizer_folder(store: AdapterStore, base_folder: Path, adapter: AdapterInfo | None) -> Path:
    return store.tokenizer_folder(adapter.digest) if adapter else base_folder


def _one_each(values: T | Sequence[T], count: int, name: str) -> Sequence[T]:
    if not isinstance(values, list | tuple):
        return [values] * count  # type: ignore[list-item]
    if len(values) != count:
        raise RequestError(f"{name} has {len(values)} items for {count} prompts", name)
    return values


def _shut_down(engine: Engine, mailboxes: Mailboxes, scratch: "tempfile.TemporaryDirectory[str]") -> None:
    engine.close()
    mailboxes.close()
    scratch.cleanup()
