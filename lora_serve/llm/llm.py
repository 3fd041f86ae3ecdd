"""The engine in the caller's own process, without Ray."""

import os
import tempfile
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from functools import cache, lru_cache, partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Self, TypeVar

from lora_serve.adapters.storage.fetch import fetch, fingerprint
from lora_serve.adapters.storage.store import AdapterStore
from lora_serve.adapters.sums import weighted_sum
from lora_serve.checkpoint.locate import ModelLocation
from lora_serve.checkpoint.weights import Checkpoint
from lora_serve.config import EngineConfig
from lora_serve.engine.admission import ModelLimits, admit
from lora_serve.engine.capacity import Capacity
from lora_serve.engine.coercion import as_float, as_integer, describe
from lora_serve.engine.engine import Engine
from lora_serve.engine.executor import Executor
from lora_serve.engine.request import Output, Request
from lora_serve.engine.sampling_params import SamplingParams
from lora_serve.engine.structured_output.matcher import GrammarMatcher
from lora_serve.errors import RequestError
from lora_serve.identity import AdapterInfo
from lora_serve.llm.output_router import OutputRouter
from lora_serve.model.distributed import SingleRank
from lora_serve.sandbox.grammars import check_grammar
from lora_serve.text.completion import Completion, extend
from lora_serve.text.detokenizer import Detokenizer
from lora_serve.text.tokenizer import Json, Tokenizer
from lora_serve.worker.settings import choose_device
from lora_serve.worker.uniproc_executor import UniProcExecutor
from lora_serve.worker.worker import Worker

__all__ = ["LLM", "Completion"]

T = TypeVar("T")
Prompt = str | Sequence[int]
ModelPath = str | os.PathLike[str]
AdapterChoice = ModelPath | Mapping[ModelPath, float] | None
"""A folder, Hub repository or URL; several with their scales, for a weighted sum; or None for the base."""


class LLM:
    """Takes the engine's options as keywords, as in `LLM("org/name", dtype="float32")`.

    Prompts run in one batch whatever their adapters, also when several threads call at once.
    """

    def __init__(self, model: ModelPath, **options: Any) -> None:
        config = EngineConfig.parse({"model": _as_path(model, "model"), **options})
        base = ModelLocation.find(config.model)
        config.context_length(
            base.spec
        )  # refuses a length that the model cannot have, before any download
        self._ignored_settings = config.ignore_adapter_settings
        self._folder = base.folder(weights=True)
        self._checkpoint = Checkpoint(self._folder, base.spec)
        scratch = tempfile.TemporaryDirectory(prefix="lora-serve-")
        self._store = AdapterStore(scratch.name)
        self._known: dict[str, tuple[Hashable, AdapterInfo]] = {}
        self._folder_of = partial(_tokenizer_folder, self._store, self._folder)
        self._base_tokenizer = cache(partial(Tokenizer, self._folder))
        self._own_tokenizer = lru_cache(maxsize=8)(partial(_own_tokenizer, self._base_tokenizer))
        self._mailboxes = mailboxes = OutputRouter()
        guide = partial(GrammarMatcher, vocab_size=base.spec.vocab_size, folders=self._folder_of)
        executor, capacity = self._start_shards(config)
        self._limits = ModelLimits.of(base.spec, capacity.max_model_len)
        self._engine = Engine(executor, capacity, guide, mailboxes.deliver, mailboxes.close)
        self._finalizer = weakref.finalize(self, _shut_down, self._engine, mailboxes, scratch)

    def generate(
        self,
        prompts: str | Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        adapter: AdapterChoice | list[AdapterChoice] = None,
    ) -> list[Completion]:
        """Continue texts or lists of ids. `params` and `adapter` are one for all, or lists of one each."""
        given = (
            [prompts]
            if isinstance(prompts, str)
            else _as_list(prompts, "prompts", "a text or a list")
        )
        checked = [_checked_prompt(prompt) for prompt in given]
        adapters = self._resolve_each(adapter, len(checked))
        pairs = zip(checked, adapters, strict=True)
        ids = [
            self._tokenizer(info).encode(text) if isinstance(text, str) else text
            for text, info in pairs
        ]
        return self._run(ids, params, adapters)

    def chat(
        self,
        conversations: Sequence[Json] | Sequence[Sequence[Json]],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        adapter: AdapterChoice | list[AdapterChoice] = None,
    ) -> list[Completion]:
        """Reply to a list of `{"role": ..., "content": ...}` messages, or to each of several such lists."""
        given = _as_list(conversations, "conversations", "a list of messages")
        chats = [given] if given and isinstance(given[0], Mapping) else given
        adapters = self._resolve_each(adapter, len(chats))
        prompts = []
        for chat, info in zip(chats, adapters, strict=True):
            messages = _as_list(
                chat, "conversations", "a list of messages, or a list of such lists"
            )
            prompts.append(
                self._tokenizer(info).encode_chat(messages, owner=info.digest if info else None)
            )
        return self._run(prompts, params, adapters)

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start_shards(self, config: EngineConfig) -> tuple[Executor, Capacity]:
        open_weights = partial(Checkpoint, self._folder, self._checkpoint.spec)
        shard = Worker(config, open_weights, self._store, SingleRank(), choose_device(config))
        shard.warm_up()
        return UniProcExecutor(shard), shard.capacity

    def _run(
        self,
        prompts: Sequence[Sequence[int]],
        params: SamplingParams | Sequence[SamplingParams] | None,
        adapters: list[AdapterInfo | None],
    ) -> list[Completion]:
        all_params = _checked_params(params, len(prompts))
        each = zip(prompts, all_params, adapters, strict=True)
        requests = [
            admit(prompt, settings, adapter, self._limits) for prompt, settings, adapter in each
        ]
        completions = {request.id: Completion(request.prompt_token_ids) for request in requests}
        unfinished = {request.id: self._detokenizer(request) for request in requests}
        outputs: SimpleQueue[Output] = SimpleQueue()
        with self._mailboxes.listen(list(completions), outputs.put):
            self._engine.add_requests(*requests)
            try:
                while unfinished:
                    if (output := outputs.get()).request_id not in unfinished:
                        continue  # it ran on past a stop string
                    if output.error:
                        raise output.error
                    extend(completions[output.request_id], output, unfinished[output.request_id])
                    if completions[output.request_id].finish_reason:
                        del unfinished[output.request_id]
                        self._engine.abort_request(output.request_id)
            finally:
                for request_id in unfinished:
                    self._engine.abort_request(request_id)
        return list(completions.values())

    def _resolve_each(
        self, adapter: AdapterChoice | list[AdapterChoice], count: int
    ) -> list[AdapterInfo | None]:
        self._mailboxes.require_open()
        return [self._resolve(choice) for choice in _one_each(adapter, count, "adapter")]

    def _resolve(self, choice: AdapterChoice) -> AdapterInfo | None:
        if isinstance(choice, Mapping):
            return weighted_sum(
                [
                    (self._read(source), as_float(scale, "a scale"))
                    for source, scale in choice.items()
                ]
            )
        return None if choice is None else self._read(choice)

    def _read(self, source: ModelPath) -> AdapterInfo:
        """A folder is read again once its files change."""
        path = _as_path(source, "adapter")
        state = fingerprint(Path(os.path.expanduser(path)))
        if path not in self._known or self._known[path][0] != state:
            with fetch(path) as folder:
                info = self._store.add(
                    folder, self._checkpoint, self._folder, ignored_settings=self._ignored_settings
                )
            self._known[path] = state, info
        return self._known[path][1]

    def _tokenizer(self, adapter: AdapterInfo | None) -> Tokenizer:
        if adapter and adapter.has_tokenizer:
            return self._own_tokenizer(self._folder_of(adapter))
        return self._base_tokenizer()

    def _detokenizer(self, request: Request) -> Detokenizer:
        return Detokenizer(
            self._tokenizer(request.adapter), request.prompt_token_ids, request.params.stop
        )


def _tokenizer_folder(store: AdapterStore, base_folder: Path, adapter: AdapterInfo | None) -> Path:
    return store.tokenizer_folder(adapter.digest) if adapter else base_folder


def _own_tokenizer(base_tokenizer: Callable[[], Tokenizer], folder: Path) -> Tokenizer:
    return base_tokenizer().of_adapter(folder)


def _as_path(source: object, name: str) -> str:
    if not isinstance(source, str | os.PathLike):
        raise RequestError(f"{name} must be a path or a name, got {describe(source)}", name)
    return os.fsdecode(source)


def _as_list(values: Any, name: str, wanted: str) -> list[Any]:
    """Takes any iterable that has an order, such as a numpy array or a tensor."""
    items = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(items, Iterable) or isinstance(items, str | bytes | Mapping | Set):
        raise RequestError(f"{name} must be {wanted}, got {describe(items)}", name)
    return list(items)


def _checked_prompt(prompt: object) -> Prompt:
    if isinstance(prompt, str):
        return prompt
    token_ids = _as_list(
        prompt, "prompts", "texts, or token ids as a list for each prompt, as in [[1, 2, 3]]"
    )
    return [token if type(token) is int else as_integer(token, "a token id") for token in token_ids]


def _checked_params(params: object, count: int) -> Sequence[SamplingParams]:
    is_unset = params is None or (isinstance(params, list | tuple) and not params)
    each: Sequence[Any] = _one_each(SamplingParams() if is_unset else params, count, "params")
    for settings in each:
        if not isinstance(settings, SamplingParams):
            raise RequestError(f"params must be SamplingParams, got {describe(settings)}", "params")
    # A grammar that crashes the compiler would end the caller's process.
    for grammar in {settings.grammar for settings in each if settings.grammar}:
        check_grammar(grammar, "grammar")
    return each


def _one_each(values: T | Sequence[T], count: int, name: str) -> Sequence[T]:
    if not isinstance(values, list | tuple):
        return [values] * count  # type: ignore[list-item]
    if len(values) != count:
        raise RequestError(f"{name} has {len(values)} items for {count} prompts", name)
    return values


def _shut_down(
    engine: Engine, mailboxes: OutputRouter, scratch: "tempfile.TemporaryDirectory[str]"
) -> None:
    engine.close()
    mailboxes.close()
    scratch.cleanup()
