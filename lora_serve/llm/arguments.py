"""Checks of what a caller hands to `LLM`, so that a mistake is a `RequestError` that names it."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any

from lora_serve.engine.coercion import as_integer, describe
from lora_serve.engine.sampling_params import SamplingParams
from lora_serve.errors import RequestError
from lora_serve.sandbox.grammars import check_grammar
from lora_serve.text.chat_template import ONLY_TEXT
from lora_serve.text.tokenizer import ChatOptions, Json

_MEDIA = ("image", "image_url", "audio", "audio_url", "input_audio", "video", "video_url", "file")
"""The types of part, and the keys in a part, for which vision templates print a placeholder."""


def as_path(value: object, name: str) -> str:
    """Return a path or a Hub name as text."""
    if not isinstance(value, str | os.PathLike):
        raise RequestError(f"{name} must be a path or a name, got {describe(value)}", name)
    return os.fsdecode(value)


def as_prompts(prompts: object) -> list[str | list[int]]:
    """Return a list of prompts, each a text or a list of token ids."""
    if isinstance(prompts, str):
        return [prompts]
    return [_as_prompt(prompt) for prompt in _as_list(prompts, "prompts", "a text or a list")]


def as_conversations(conversations: object) -> list[list[Any]]:
    """Return a list of conversations. Short of media, only the chat template judges messages."""
    items = _as_list(conversations, "conversations", "a list of messages")
    if items and isinstance(items[0], Mapping):
        items = [items]
    wanted = "a list of messages, or a list of such lists"
    chats = [_as_list(item, "conversations", wanted) for item in items]
    for chat in chats:
        for message in chat:
            _refuse_media(message)
    return chats


def as_prompts_or_conversations(prompts: object) -> list[str | list[Any]]:
    """Do as `as_conversations` if the first item is a message or starts with one."""
    if isinstance(prompts, str):
        return [prompts]
    items = _as_list(prompts, "prompts", "a text or a list")
    if items and (isinstance(items[0], Mapping) or is_conversation(items[0])):
        return [*as_conversations(items)]
    return as_prompts(items)


def as_tools(tools: object) -> list[Json]:
    """Return the tools as JSON schemas. As in transformers, a documented function is one too."""
    items = [] if tools is None else _as_list(tools, "tools", "a list")
    return [_as_tool(_schema_of(item) if callable(item) else item) for item in items]


def as_chat_options(
    add_generation_prompt: bool | None, continue_final_message: bool, variables: object
) -> ChatOptions:
    if variables is not None and not isinstance(variables, Mapping):
        raise RequestError(
            f"chat_template_kwargs must be a mapping, got {describe(variables)}",
            "chat_template_kwargs",
        )
    return ChatOptions.of(add_generation_prompt, continue_final_message, variables)


def as_template(template: object) -> str | None:
    if template is None or (isinstance(template, str) and "{{" in template):
        return template
    raise RequestError(
        f"chat_template must be a template's text, got {describe(template)}", "chat_template"
    )


def is_conversation(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def params_for_each(params: object, num_prompts: int) -> Sequence[SamplingParams]:
    """Return each prompt's sampling parameters, after a trial compilation of their grammars."""
    is_unset = params is None or (isinstance(params, list | tuple) and not params)
    all_params = one_for_each(SamplingParams() if is_unset else params, num_prompts, "params")
    for item in all_params:
        if not isinstance(item, SamplingParams):
            raise RequestError(f"params must be SamplingParams, got {describe(item)}", "params")
    # A grammar that crashes the compiler would end the caller's process.
    for grammar in {item.grammar for item in all_params if item.grammar}:
        check_grammar(grammar, "grammar")
    return all_params


def predictions_for_each(predictions: object, num_prompts: int) -> list[str | list[int]]:
    """Return each prompt's prediction, as a text or as token ids. None becomes an empty one."""
    each = one_for_each(predictions, num_prompts, "prediction")
    return [[] if item is None else _as_prompt(item, "prediction") for item in each]


def one_for_each(values: object, num_prompts: int, name: str) -> Sequence[Any]:
    """Repeat a single value for every prompt, or check that a list has one for each."""
    if not isinstance(values, list | tuple):
        return [values] * num_prompts
    if len(values) != num_prompts:
        raise RequestError(f"{name} has {len(values)} items for {num_prompts} prompts", name)
    return values


def _schema_of(function: Callable[..., Any]) -> Json:
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:  # it raises several kinds for a missing docstring or type
        raise RequestError(f"tools: {error}", "tools") from error


def _as_tool(tool: Any) -> Json:
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    is_named = isinstance(function, Mapping) and isinstance(function.get("name"), str)
    if not function or not is_named or not isinstance(function.get("parameters") or {}, Mapping):
        wanted = '{"type": "function", "function": {"name": ..., "parameters": {...}}}'
        raise RequestError(f"each tool must be a function or {wanted}", "tools")
    return tool


def _refuse_media(message: object) -> None:
    content = message.get("content") if isinstance(message, Mapping) else None
    for part in content if isinstance(content, list | tuple) else ():
        if not isinstance(part, Mapping):
            continue
        for kind in _MEDIA:
            if part.get("type") == kind or part.get(kind) is not None:
                raise RequestError(
                    f"a message has {kind!r} in it, but {ONLY_TEXT}", "conversations"
                )


def _as_prompt(prompt: object, name: str = "prompts") -> str | list[int]:
    if isinstance(prompt, str):
        return prompt
    wanted = "texts, or token ids as a list for each prompt, as in [[1, 2, 3]]"
    items = _as_list(prompt, name, wanted)
    return [item if type(item) is int else as_integer(item, "a token id") for item in items]


def _as_list(values: Any, name: str, wanted: str) -> list[Any]:
    """Convert any iterable that has an order, such as a numpy array or a tensor."""
    items = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(items, Iterable) or isinstance(items, str | bytes | Mapping | Set):
        raise RequestError(f"{name} must be {wanted}, got {describe(items)}", name)
    return list(items)
