"""OpenAI's messages and tools, and the prompt that they make."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from lora_serve.api.http.body import RequestModel, count_nodes, off_loop_if_body_is_large, only
from lora_serve.errors import RequestError
from lora_serve.serving import limits
from lora_serve.serving.model_resolver import ResolvedModel
from lora_serve.text.call_ids import needs_short_ids, shorten
from lora_serve.text.tokenizer import ChatOptions, Json
from lora_serve.text.tool_calls import spell_out

FunctionName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,256}$")]

# Python functions, so that other threads get the GIL in the midst of millions of numbers.
_decode_json = json.JSONDecoder(
    parse_float=lambda text: float(text), parse_int=lambda text: int(text)
).decode


class _Echoed(RequestModel):
    """Clients send replies back with fields of their own, which no template reads."""

    model_config = ConfigDict(extra="ignore")


class TextPart(_Echoed):
    type: Literal["text"]
    text: str


class CalledFunction(_Echoed):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(_Echoed):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(_Echoed):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)] = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None
    function_call: Annotated[Any, only(None)] = None
    audio: Annotated[Any, only(None)] = None


class Function(RequestModel):
    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(RequestModel):
    type: Literal["function"]
    function: Function


class Conversation(RequestModel):
    messages: list[Message] = Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field([], max_length=limits.MAX_TOOLS, fail_fast=True)
    add_generation_prompt: bool | None = None
    """The default is true, unless the final message is to be continued."""
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field({})

    async def render(self, target: ResolvedModel, tools: Sequence[Tool]) -> str:
        template = target.tokenizer.chat_template(tools=bool(tools)) or ""
        messages, offered = await off_loop_if_body_is_large(
            partial(self._for_template, template, tools)
        )
        opens_reply = self.add_generation_prompt
        options = ChatOptions(
            add_generation_prompt=not self.continue_final_message
            if opens_reply is None
            else opens_reply,
            continue_final_message=self.continue_final_message,
            variables=self.chat_template_kwargs,
        )
        return await target.tokenizer.render_chat(
            messages, offered, options, owner=target.digest
        ).wait()

    def _for_template(self, template: str, tools: Sequence[Tool]) -> tuple[list[Json], list[Json]]:
        """The messages and the tools, in the form that the template can take."""
        messages = _plain_messages(self.messages, template)
        offered: list[Json] = [tool.model_dump(exclude_unset=True) for tool in tools]
        if "tools" not in template and "tool_calls" not in template:
            return spell_out(messages, offered), []
        return messages, offered


def _plain_messages(messages: Sequence[Message], template: str) -> list[Json]:
    plain = [_as_plain(message) for message in messages]
    calls = [call for message in plain for call in message.get("tool_calls", ())]
    results = [message for message in plain if "tool_call_id" in message]
    _parse_arguments([call["function"] for call in calls])
    if (calls or results) and needs_short_ids(template):
        for call in calls:
            call["id"] = shorten(call["id"])
        for result in results:
            result["tool_call_id"] = shorten(result["tool_call_id"])
    if "developer" not in template:
        for message in plain:
            if message["role"] == "developer":
                message["role"] = "system"
    return list(plain)


def _as_plain(message: Message) -> dict[str, Any]:
    fields = message.model_dump(exclude_none=True)
    if not isinstance(message.content, str):
        fields["content"] = "\n".join(part.text for part in message.content)
    if not message.tool_calls:
        del fields["tool_calls"]
    return fields


def _parse_arguments(functions: Sequence[dict[str, Any]]) -> None:
    """Templates expect an object. Arguments that were cut short stay text."""
    num_nodes = 0
    for function in functions:
        if not isinstance(function["arguments"], str):
            continue
        num_nodes += count_nodes(function["arguments"].encode())
        if num_nodes > limits.MAX_JSON_NODES:
            most = f"{limits.MAX_JSON_NODES} arrays, objects and strings"
            raise RequestError(f"the arguments of the tool calls have more than {most}", "messages")
        with suppress(ValueError, RecursionError):
            function["arguments"] = _decode_json(function["arguments"])
