"""Conversations, and how they are fitted to what a chat template can take.

A template declares nothing of what it supports, and one that does not know a role or a field mostly
drops it in silence. So its features are read from its source, here and in `tool_calls.call_format`.
The source is only searched: it may be an adapter's, which is parsed nowhere but in the sandbox.
"""

import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from lora_serve.sandbox.content_parts import join_parts, may_read_parts
from lora_serve.text.grammar import json_text
from lora_serve.text.tokenizer import ChatOptions, Json
from lora_serve.text.tool_calls import short_call_id

ONLY_TEXT = "only text is served: no images, audio, video or files"
"""Why any other part of a message is refused."""

_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")
_ID_LENGTH_CHECK = re.compile(r"id\W{0,8}length\s{0,8}!=\s{0,8}9\b")
_TOOLS_HEADING = 'Functions, each called as {"name": ..., "arguments": {...}}:'


@dataclass(frozen=True, slots=True)
class Conversation:
    """Messages and tools in the shapes of OpenAI's chat, whatever protocol they came in.

    A protocol knows nothing of templates: `fit_to_template` does the rest.
    """

    messages: Sequence[Json]
    """Each has a `role`, and as `content` a text, which may be empty, or a list of text parts.

    An assistant's may have its thinking as `reasoning_content`, and `tool_calls`, each as in
    `{"id": ..., "type": "function", "function": {"name": ..., "arguments": ...}}`. Any id will do,
    and the arguments are an object or any text. A result has the role "tool" and a `tool_call_id`.
    """
    tools: Sequence[Json] = ()
    """Each as in `{"type": "function", "function": {"name": ..., "parameters": ...}}`."""
    options: ChatOptions = ChatOptions()  # noqa: RUF009 (it is immutable)
    thinking: bool | None = None
    """Whether the model is to think before it answers. None leaves that to the template."""
    reasoning_effort: str | None = None
    """For the few templates that read it. "none" turns thinking off, and any other turns it on."""


def fit_to_template(conversation: Conversation, template: str, has_processor: bool) -> Conversation:
    """Rewrite the parts of a conversation that the template would drop or refuse.

    A vision model's template joins a message's parts in its own way, as under its processor.
    """
    messages = conversation.messages
    tools = conversation.tools
    messages = _with_parsed_arguments(messages)
    if not (has_processor and may_read_parts(template)):
        messages = [_with_plain_text(message) for message in messages]
    if "developer" not in template:
        messages = [_developer_as_system(message) for message in messages]
    if any(map(_has_call_ids, messages)) and _ID_LENGTH_CHECK.search(template):
        messages = [_with_short_call_ids(message) for message in messages]
    if "tools" not in template and "tool_calls" not in template:
        messages = _spell_out(messages, tools)
        tools = []
    return Conversation(messages, tools, _with_thinking(conversation))


def _with_thinking(conversation: Conversation) -> ChatOptions:
    """Set the variables by which templates switch thinking, unless the client has set them."""
    thinking = conversation.thinking
    variables: dict[str, object] = {}
    if effort := conversation.reasoning_effort:
        variables["reasoning_effort"] = effort
        if thinking is None:
            thinking = effort != "none"
    if thinking is not None:
        variables |= {"enable_thinking": thinking, "thinking": thinking}
    options = conversation.options
    return options._replace(variables={**variables, **(options.variables or {})})


def _with_parsed_arguments(messages: Sequence[Json]) -> list[Json]:
    return [
        {**message, "tool_calls": list(map(_parsed_call, message["tool_calls"]))}
        if "tool_calls" in message
        else message
        for message in messages
    ]


def _parsed_call(call: Json) -> Json:
    arguments = call["function"]["arguments"]
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments or "{}")
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _with_plain_text(message: Json) -> Json:
    content = message["content"]
    return message if isinstance(content, str) else {**message, "content": join_parts(content)}


def _developer_as_system(message: Json) -> Json:
    return {**message, "role": "system"} if message["role"] == "developer" else message


def _has_call_ids(message: Json) -> bool:
    return "tool_calls" in message or "tool_call_id" in message


def _with_short_call_ids(message: Json) -> Json:
    """Give a message the ids of nine letters and digits that Mistral's templates demand."""
    fitted = dict(message)
    if "tool_calls" in message:
        calls = message["tool_calls"]
        fitted["tool_calls"] = [{**call, "id": _shorten(call["id"])} for call in calls]
    if "tool_call_id" in message:
        fitted["tool_call_id"] = _shorten(message["tool_call_id"])
    return fitted


def _shorten(call_id: str) -> str:
    """Return a short id. A call and its result get the same one, in every request."""
    if _SHORT_ID.fullmatch(call_id):
        return call_id
    return short_call_id(hashlib.sha256(call_id.encode()).digest())


def _spell_out(messages: Sequence[Json], tools: Sequence[Json]) -> list[Json]:
    """Put the tools, the calls and their results into the messages' text."""
    spelt = [_spell_out_message(message) for message in messages]
    if tools:
        listing = "\n".join(map(_function_text, tools))
        first = _with_plain_text(spelt[0])
        spelt[0] = {**first, "content": f"{_TOOLS_HEADING}\n{listing}\n\n{first['content']}"}
    return spelt


def _spell_out_message(message: Json) -> Json:
    if message["role"] == "tool":
        result = join_parts(message["content"])
        return {"role": "user", "content": f"The function returned: {result}"}
    if "tool_calls" not in message:
        return message
    lines = [join_parts(message["content"]), *map(_function_text, message["tool_calls"])]
    return {**message, "content": "\n".join(line for line in lines if line)}


def _function_text(tool_or_call: Json) -> str:
    return json_text(tool_or_call["function"], ensure_ascii=False)
