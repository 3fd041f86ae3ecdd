"""`LLM`, the engine in the caller's own process. It is the shortest way through the project.

A call names its adapters, which are converted into the store, and tokenises its prompts. `admit`
makes a `Request` of each prompt. The `Engine` batches those with all others on its own thread, and
runs each step on a `Worker`. Its `Output`s come back through the `OutputRouter` to the caller's
thread, where a `Collector` turns them into a result.

The server takes the same steps, spread over Ray's processes.
"""

import os
import tempfile
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple, Self

from tqdm import tqdm

from lora_serve.adapters.storage.fetch import fetch, fingerprint
from lora_serve.adapters.storage.store import AdapterStore
from lora_serve.adapters.sums import weighted_sum
from lora_serve.checkpoint.locate import ModelLocation
from lora_serve.checkpoint.weights import Checkpoint
from lora_serve.config import EngineConfig
from lora_serve.engine.admission import CLASSIFYING, ModelLimits, admit, require_task
from lora_serve.engine.capacity import Capacity
from lora_serve.engine.coercion import as_float
from lora_serve.engine.engine import Engine
from lora_serve.engine.executor import Executor
from lora_serve.engine.request import Output, Request
from lora_serve.engine.sampling_params import SamplingParams
from lora_serve.engine.structured_output.matcher import GrammarMatcher
from lora_serve.identity import AdapterInfo
from lora_serve.llm import arguments
from lora_serve.llm.collectors import ClassificationCollector, Collector, CompletionCollector
from lora_serve.llm.completion import Classification, Completion
from lora_serve.llm.output_router import OutputRouter
from lora_serve.llm.prompts import EncodedPrompt, encode_chat, encode_prompt
from lora_serve.model.distributed import SingleRank
from lora_serve.text.tokenizer import ChatOptions, Json, Tokenizer
from lora_serve.worker.startup.settings import choose_device
from lora_serve.worker.uniproc_executor import UniProcExecutor
from lora_serve.worker.worker import Worker

Prompt = str | Sequence[int]
ModelPath = str | os.PathLike[str]
AdapterChoice = ModelPath | Mapping[ModelPath, float] | None
"""A folder, Hub repository or URL; several with scales, for a weighted sum; or None, the base."""

_NUM_KEPT_TOKENIZERS = 8


class _KnownAdapter(NamedTuple):
    """An adapter that is in the store, and the state of its files when it was read."""

    fingerprint: Hashable
    info: AdapterInfo


class LLM:
    """Generates text with one base model and any number of adapters.

    It takes the engine's options as keywords, as in `LLM("org/name", dtype="float32")`. Prompts
    run in one batch whatever their adapters, also when several threads call at once.
    """

    def __init__(self, model: ModelPath, **options: Any) -> None:
        config = EngineConfig.parse({"model": arguments.as_path(model, "model"), **options})
        base = ModelLocation.find(config.model)
        config.check_against(base.spec)  # before any weights are downloaded
        self._folder = base.folder(weights=True)
        self._checkpoint = Checkpoint(self._folder, base.spec)

        store_folder = tempfile.TemporaryDirectory(prefix="lora-serve-")
        self._store = AdapterStore(store_folder.name)
        self._known_adapters: dict[str, _KnownAdapter] = {}
        self._ignored_settings = config.ignore_adapter_settings

        # Nothing that the engine holds may refer to `self`, or the finalizer would never run.
        self._tokenizer_folder = partial(_tokenizer_folder, self._store, self._folder)
        self._base_tokenizer = cache(partial(Tokenizer, self._folder))
        load_own_tokenizer = partial(_load_own_tokenizer, self._base_tokenizer)
        self._own_tokenizer = lru_cache(_NUM_KEPT_TOKENIZERS)(load_own_tokenizer)
        make_matcher = partial(
            GrammarMatcher, vocab_size=base.spec.vocab_size, folders=self._tokenizer_folder
        )

        executor, capacity = self._start_shards(config)
        self._limits = ModelLimits.of(base.spec, capacity.max_model_len)
        self._router = OutputRouter()
        self._engine = Engine(
            executor, capacity, make_matcher, self._router.deliver, self._router.close
        )
        self._finalizer = weakref.finalize(
            self, _shut_down, self._engine, self._router, store_folder
        )

    def generate(
        self,
        prompts: str | Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        adapter: AdapterChoice | list[AdapterChoice] = None,
        *,
        prediction: str | Sequence[Prompt | None] | None = None,
        use_tqdm: bool = True,
    ) -> list[Completion]:
        """Continue texts or lists of token ids.

        `params`, `adapter` and `prediction` are one value for all prompts, or a list with one for
        each. A prediction is the reply that is expected: it changes no result, but may speed it up.
        A prompt's `n` replies follow one another. `use_tqdm` shows progress, on a terminal.
        """
        checked_prompts = arguments.as_prompts(prompts)
        adapters = self._resolve_each(adapter, len(checked_prompts))
        encoded = [
            encode_prompt(self._tokenizer(info), prompt)
            for prompt, info in zip(checked_prompts, adapters, strict=True)
        ]
        return self._complete(encoded, params, adapters, prediction, use_tqdm)

    def chat(
        self,
        conversations: Sequence[Json] | Sequence[Sequence[Json]],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        adapter: AdapterChoice | list[AdapterChoice] = None,
        *,
        prediction: str | Sequence[Prompt | None] | None = None,
        tools: Sequence[Json | Callable[..., Any]] | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Json | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        use_tqdm: bool = True,
    ) -> list[Completion]:
        """Reply to a list of `{"role": ..., "content": ...}` messages, or to each of several lists.

        The chat template gets the messages as they are, but for content in a form that it drops.
        `tools` and the template's arguments are those of transformers' `apply_chat_template`.
        A template that does not read `tools` gets them in a system message before the others.
        """
        chats = arguments.as_conversations(conversations)
        checked_tools = arguments.as_tools(tools)
        template = arguments.as_template(chat_template)
        options = arguments.as_chat_options(
            add_generation_prompt, continue_final_message, chat_template_kwargs
        )
        adapters = self._resolve_each(adapter, len(chats))
        encoded = []
        for messages, info in zip(chats, adapters, strict=True):
            tokenizer = self._tokenizer(info).with_chat_template(template)
            owner = info.digest if info else None
            encoded.append(encode_chat(tokenizer, messages, checked_tools, options, owner))
        return self._complete(encoded, params, adapters, prediction, use_tqdm)

    def classify(
        self,
        prompts: str | Sequence[Prompt] | Sequence[Json] | Sequence[Sequence[Json]],
        adapter: AdapterChoice | list[AdapterChoice],
        *,
        use_activation: bool = True,
        use_tqdm: bool = True,
    ) -> list[Classification]:
        """Run a `SEQ_CLS` adapter on what `generate` takes, or on what `chat` does.

        `adapter` is one for all prompts, or a list with one for each.
        """
        checked_prompts = arguments.as_prompts_or_conversations(prompts)
        adapters = self._resolve_each(adapter, len(checked_prompts))
        collectors = []
        for prompt, info in zip(checked_prompts, adapters, strict=True):
            require_task(info, "classify")
            token_ids = self._encode_for_classifier(prompt, info)
            request = admit(token_ids, CLASSIFYING, info, self._limits, task="classify")
            collectors.append(ClassificationCollector(request, use_activation=use_activation))
        self._run(collectors, use_tqdm)
        return [collector.result for collector in collectors]

    def close(self) -> None:
        """Stop the engine, and fail the calls that still wait for it."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start_shards(self, config: EngineConfig) -> tuple[Executor, Capacity]:
        """Load the model on one worker, which holds the whole of it, and warm that up."""
        open_weights = partial(Checkpoint, self._folder, self._checkpoint.spec)
        worker = Worker(config, open_weights, self._store, SingleRank(), choose_device(config))
        worker.warm_up()
        return UniProcExecutor(worker), worker.capacity

    def _complete(
        self,
        prompts: Sequence[EncodedPrompt],
        params: SamplingParams | Sequence[SamplingParams] | None,
        adapters: Sequence[AdapterInfo | None],
        prediction: object,
        use_tqdm: bool,
    ) -> list[Completion]:
        """Generate the `n` replies to each prompt."""
        token_ids = [prompt.token_ids for prompt in prompts]
        requests = self._admit(token_ids, params, adapters, prediction)
        collectors = []
        for request, prompt in zip(requests, prompts, strict=True):
            for number in range(request.params.n):
                choice = replace(request, id=f"{request.id}-{number}", choice=number)
                collectors.append(CompletionCollector(choice, prompt.reply_format))
        self._run(collectors, use_tqdm)
        return [collector.result for collector in collectors]

    def _admit(
        self,
        prompts: Sequence[Sequence[int]],
        params: SamplingParams | Sequence[SamplingParams] | None,
        adapters: Sequence[AdapterInfo | None],
        prediction: object,
    ) -> list[Request]:
        """Make a request of each prompt. If one is refused, none has started."""
        all_params = arguments.params_for_each(params, len(prompts))
        predictions = arguments.predictions_for_each(prediction, len(prompts))
        requests = []
        for prompt, its_params, adapter, expected in zip(
            prompts, all_params, adapters, predictions, strict=True
        ):
            if isinstance(expected, str):
                expected = self._tokenizer(adapter).encode(expected, add_special_tokens=False)
            requests.append(admit(prompt, its_params, adapter, self._limits, prediction=expected))
        return requests

    def _run(self, collectors: Sequence[Collector], use_tqdm: bool) -> None:
        """Run each collector's request to its end. The first failure aborts the others."""
        unfinished = {collector.request.id: collector for collector in collectors}
        outputs: SimpleQueue[Output] = SimpleQueue()
        # None shows the bar only on a terminal. With `miniters=0` its clock runs between replies.
        disable = None if use_tqdm else True
        bar = tqdm(total=len(collectors), unit="reply", leave=False, miniters=0, disable=disable)
        with bar, self._router.listen(list(unfinished), outputs.put):
            self._engine.add_requests(*(collector.request for collector in collectors))
            try:
                while unfinished:
                    output = outputs.get()
                    if output.request_id not in unfinished:
                        continue  # The engine ran on past a stop string.
                    if output.error:
                        raise output.error
                    is_whole = unfinished[output.request_id].add(output)
                    if is_whole:
                        del unfinished[output.request_id]
                        self._engine.abort_request(output.request_id)
                    bar.update(int(is_whole))
            finally:
                for request_id in unfinished:
                    self._engine.abort_request(request_id)

    def _encode_for_classifier(
        self, prompt: str | list[Any], adapter: AdapterInfo | None
    ) -> Sequence[int]:
        """Tokenise a text or a conversation. A conversation gets no opening of a further reply."""
        tokenizer = self._tokenizer(adapter)
        if isinstance(prompt, str):
            return tokenizer.encode(prompt)
        if not arguments.is_conversation(prompt):
            return prompt
        options = ChatOptions(add_generation_prompt=False)
        owner = adapter.digest if adapter else None
        return tokenizer.encode_chat(prompt, None, options, owner=owner)

    def _tokenizer(self, adapter: AdapterInfo | None) -> Tokenizer:
        if adapter and adapter.has_tokenizer:
            return self._own_tokenizer(self._tokenizer_folder(adapter))
        return self._base_tokenizer()

    def _resolve_each(
        self, adapter: AdapterChoice | list[AdapterChoice], num_prompts: int
    ) -> list[AdapterInfo | None]:
        """Return each prompt's adapter, or None for the base model."""
        self._router.require_open()  # The store's folder has gone with a closed engine.
        choices = arguments.one_for_each(adapter, num_prompts, "adapter")
        return [self._resolve(choice) for choice in choices]

    def _resolve(self, choice: AdapterChoice) -> AdapterInfo | None:
        if choice is None:
            return None
        if not isinstance(choice, Mapping):
            return self._read(choice)
        parts = [(self._read(path), as_float(scale, "a scale")) for path, scale in choice.items()]
        return weighted_sum(parts)

    def _read(self, source: ModelPath) -> AdapterInfo:
        """Validate an adapter and put it in the store. A folder is read again once it changes."""
        path = arguments.as_path(source, "adapter")
        current = fingerprint(Path(os.path.expanduser(path)))
        known = self._known_adapters.get(path)
        if known and known.fingerprint == current:
            return known.info
        with fetch(path) as folder:
            info = self._store.add(
                folder, self._checkpoint, self._folder, ignored_settings=self._ignored_settings
            )
        self._known_adapters[path] = _KnownAdapter(current, info)
        return info


def _tokenizer_folder(store: AdapterStore, base_folder: Path, adapter: AdapterInfo | None) -> Path:
    return store.tokenizer_folder(adapter.digest) if adapter else base_folder


def _load_own_tokenizer(base_tokenizer: Callable[[], Tokenizer], folder: Path) -> Tokenizer:
    return base_tokenizer().of_adapter(folder)


def _shut_down(
    engine: Engine, router: OutputRouter, store_folder: "tempfile.TemporaryDirectory[str]"
) -> None:
    engine.close()
    router.close()
    store_folder.cleanup()
