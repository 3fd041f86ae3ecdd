"""A model's tokenizer and chat template. Safe to share between threads."""

import asyncio
import copy
import inspect
from collections.abc import Hashable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, Self
from weakref import WeakValueDictionary

from lora_serve.checkpoint.processor import has_processor
from lora_serve.errors import AdapterError, ConfigError, RequestError
from lora_serve.sandbox.process import LimitError
from lora_serve.sandbox.sandbox import Job
from lora_serve.sandbox.template_traits import TemplateTraits
from lora_serve.sandbox.templates import render_template, try_template
from lora_serve.tenancy import to_thread
from lora_serve.text import sandboxed
from lora_serve.text.vocabulary import LoadedVocabulary, Vocabulary

Json = Mapping[str, Any]

_MAX_INLINE_LENGTH = 4096
"""Handing a shorter text to a thread costs more than tokenising it."""
_MAX_THREAD_LENGTH = 512 << 10
"""A longer text could take a gigabyte, so it is tokenised in a sandbox."""
_MAX_THREAD_DECODED_LENGTH = 8 << 20


class ChatOptions(NamedTuple):
    """How a conversation is rendered. The names are those of transformers."""

    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Json | None = None
    """For the template to read, as Qwen's `enable_thinking`."""

    @classmethod
    def of(
        cls,
        add_generation_prompt: bool | None,
        continue_final_message: bool,
        variables: Json | None,
    ) -> "ChatOptions":
        """Fill in the default: a new reply begins, unless the final message is to be continued."""
        if add_generation_prompt is None:
            add_generation_prompt = not continue_final_message
        return cls(add_generation_prompt, continue_final_message, variables)


class Tokenizer:
    """Gives the ids that transformers gives, and the bytes that each token stands for.

    The constructor trusts its folder, and loads the tokenizer in this process. An adapter's comes
    from `of_adapter`, and is only ever run in a sandbox.
    """

    def __init__(self, folder: Path) -> None:
        loaded = LoadedVocabulary(folder)
        self.named_tokens = loaded.named_tokens
        """As in {"eos_token": "</s>"}."""
        self.has_processor = has_processor(folder)
        """Whether it is a vision model's, whose processor gives the template a message's parts."""
        self.has_own_template = False
        """Whether it is an adapter's, with a template that the base model does not have."""
        self._saved_templates = _by_name(loaded.chat_templates)
        """The base model's, as its folder has them."""
        self._templates = self._saved_templates
        self._traits: dict[str, TemplateTraits] = {}
        """By the source of each template that has been tried."""
        self._folder = folder
        self._loaded: LoadedVocabulary | None = loaded
        """None for an adapter's tokenizer that encodes or decodes in its own way."""
        self.vocabulary: Vocabulary = loaded
        self._relatives: WeakValueDictionary[bytes, Self] = WeakValueDictionary()
        """The adapters' tokenizers that are in use, by the digests of their vocabularies."""

    def with_chat_template(self, template: str | None) -> Self:
        """Return a tokenizer with this template for its own, and for adapters without one."""
        if template is None:
            return self
        changed = copy.copy(self)
        changed._templates = {"default": template}
        return changed

    def of_adapter(self, folder: Path) -> Self:
        """Load an adapter's own tokenizer in a sandbox. Blocks. Call it on the base model's."""
        assert self._loaded
        try:
            description = sandboxed.describe(folder, self._loaded.digest).result()
        except (ConfigError, LimitError) as error:
            raise AdapterError(str(error), "model") from None
        return self._derive(folder, description)

    async def of_adapter_async(self, folder: Path) -> Self:
        """Do as `of_adapter` does, without blocking the event loop."""
        loaded = self._loaded
        assert loaded
        base_digest = await asyncio.to_thread(lambda: loaded.digest)
        try:
            description = await sandboxed.describe(folder, base_digest).wait()
        except (ConfigError, LimitError) as error:
            raise AdapterError(str(error), "model") from None
        return self._derive(folder, description)

    def chat_template(self, *, tools: bool = False) -> str | None:
        """Return the template's source. Some models have a second one for use with tools."""
        if tools and self._templates.get("tool_use"):
            return self._templates["tool_use"]
        return self._templates.get("default")

    def traits(self, *, tools: bool, owner: Hashable = None) -> TemplateTraits:
        """Return what the template can do. The first call tries that in a sandbox. Blocks."""
        template = self._require_template(tools=tools)
        if template not in self._traits:
            self._traits[template] = try_template(template, self.named_tokens, owner=owner).result()
        return self._traits[template]

    async def traits_async(self, *, tools: bool, owner: Hashable = None) -> TemplateTraits:
        """Do as `traits` does, without blocking the event loop."""
        template = self._require_template(tools=tools)
        if template not in self._traits:
            job = try_template(template, self.named_tokens, owner=owner)
            self._traits[template] = await job.wait()
        return self._traits[template]

    def render_chat(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json] | None = None,
        options: ChatOptions | None = None,
        *,
        owner: Hashable = None,
    ) -> Job[str]:
        """Start to render a conversation in a sandbox, whose time the `owner`s share fairly."""
        options = options or ChatOptions()
        variables = options.variables or {}
        template = self._require_template(tools=bool(tools))
        reserved = _reserved_variables() & variables.keys() if variables else None
        if reserved:
            raise RequestError(
                f"chat_template_kwargs cannot set {min(reserved)}", "chat_template_kwargs"
            )
        arguments = {
            **self.named_tokens,
            **variables,
            "tools": tools or None,
            "add_generation_prompt": options.add_generation_prompt,
            "continue_final_message": options.continue_final_message,
        }
        return render_template(template, list(messages), arguments, owner=owner)

    def encode_chat(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json] | None = None,
        options: ChatOptions | None = None,
        *,
        owner: Hashable = None,
    ) -> list[int]:
        """Tokenise a conversation, by default up to where the assistant's reply begins. Blocks."""
        text = self.render_chat(messages, tools, options, owner=owner).result()
        return self.encode(text, add_special_tokens=False)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Tokenise a text. Blocks."""
        if self._loaded and len(text) <= _MAX_THREAD_LENGTH:
            return self._loaded.encode(text, add_special_tokens=add_special_tokens)
        return sandboxed.encode(self._folder, text, add_special_tokens, "prompt").result().tolist()

    async def encode_async(
        self, text: str, param: str, *, add_special_tokens: bool
    ) -> Sequence[int]:
        """Tokenise a text: inline, on a thread or in a sandbox. A failure names `param`."""
        if self._loaded and len(text) <= _MAX_THREAD_LENGTH:
            encode = partial(self._loaded.encode, text, add_special_tokens=add_special_tokens)
            return encode() if len(text) <= _MAX_INLINE_LENGTH else await to_thread(encode)
        return await sandboxed.encode(self._folder, text, add_special_tokens, param).wait()

    async def token_offsets_async(self, text: str, *, add_special_tokens: bool) -> Sequence[int]:
        """Return where each of a text's tokens begins in it. It runs where `encode_async` does."""
        if self._loaded and len(text) <= _MAX_THREAD_LENGTH:
            find = partial(self._loaded.token_offsets, text, add_special_tokens=add_special_tokens)
            return find() if len(text) <= _MAX_INLINE_LENGTH else await to_thread(find)
        return await sandboxed.token_offsets(self._folder, text, add_special_tokens).wait()

    def decode(self, token_ids: Sequence[int]) -> str:
        """Return the tokens' text, special tokens included. Blocks."""
        if self._loaded:
            return self._loaded.decode(token_ids)
        return sandboxed.decode(self._folder, token_ids).result()

    async def decode_async(self, token_ids: Sequence[int]) -> str:
        """Decode tokens: inline, on a thread or in a sandbox."""
        max_length = len(token_ids) * self.vocabulary.max_token_length
        if not self._loaded or max_length > _MAX_THREAD_DECODED_LENGTH:
            return await sandboxed.decode(self._folder, token_ids).wait()
        if len(token_ids) > _MAX_INLINE_LENGTH:
            return await to_thread(partial(self._loaded.decode, token_ids))
        return self._loaded.decode(token_ids)

    def _require_template(self, *, tools: bool) -> str:
        template = self.chat_template(tools=tools)
        if template is None:
            raise RequestError(
                "this model has no chat template; send it a plain prompt, or set chat_template",
                "messages",
            )
        return template

    def _derive(self, folder: Path, description: sandboxed.Description) -> Self:
        """Make an adapter's tokenizer, sharing the vocabulary of an equal one if there is one.

        Most adapters change only the template, and those of one trainer share the rest.
        """
        relative = self if description.table is None else self._relatives.get(description.digest)
        own = copy.copy(relative or self)
        own.named_tokens = description.named_tokens
        own._traits = {}
        saved = _by_name(description.chat_templates)
        # Its folder is laid over the base's, and trainers save copies of the base's templates.
        changed = {name: t for name, t in saved.items() if t != self._saved_templates.get(name)}
        own.has_own_template = bool(changed)
        own._templates = saved if "default" in changed else self._templates | changed
        if description.table is not None:
            if relative is None:
                own._folder = folder
                own._loaded = None
                own.vocabulary = description.table
            self._relatives[description.digest] = own
        return own


def _by_name(templates: str | dict[str, str] | None) -> dict[str, str]:
    if isinstance(templates, dict):
        return templates
    return {} if templates is None else {"default": templates}


@cache
def _reserved_variables() -> frozenset[str]:
    """Return the names that are arguments of the rendering, and not the template's variables."""
    from transformers.tokenization_utils_base import PreTrainedTokenizerBase

    return frozenset(inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters)
