"""OpenAI's messages and tools, and the prompt that they make."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from lora_serve.api import limits
from lora_serve.api.bodies import Body, only
from lora_serve.text.tokenizer import Json, Tokenizer
from lora_serve.text.tools import spell_out

FunctionName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,256}$")]


class _Echoed(Body):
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


class Function(Body):
    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Body):
    type: Literal["function"]
    function: Function


class Conversation(Body):
    messages: list[Message] = Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field([], max_length=limits.MAX_TOOLS, fail_fast=True)
    add_generation_prompt: bool | None = None
    """The default is true, unless the final message is to be continued."""
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field({})

    def render(self, tokenizer: Tokenizer, tools: Sequence[Tool]) -> str:
        template = tokenizer.chat_template(tools=bool(tools)) or ""
        messages = [_for_template(message, template) for message in self.messages]
        offered: list[Json] = [tool.model_dump(exclude_unset=True) for tool in tools]
        if "tools" not in template and "tool_calls" not in template:
            messages, offered = spell_out(messages, offered), []
        opens_reply = self.add_generation_prompt
        return tokenizer.render_chat(
            messages,
            offered,
            add_generation_prompt=not self.continue_final_message if opens_reply is None else opens_reply,
            continue_final_message=self.continue_final_message,
            variables=self.chat_template_kwargs,
        )


def _for_template(message: Message, template: str) -> Json:
    fields = message.model_dump(exclude_none=True)
    if message.role == "developer" and "developer" not in template:
        fields["role"] = "system"
    if not isinstance(message.content, str):
        fields["content"] = "\n".join(part.text for part in message.content)
    for call in fields["tool_calls"]:
        # Templates expect an object. Arguments that were cut short stay text.
        with suppress(TypeError, ValueError, RecursionError):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    if not message.tool_calls:
        del fields["tool_calls"]
    return fields
