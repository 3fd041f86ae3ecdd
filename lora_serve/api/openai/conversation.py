"""OpenAI's messages and tools, and the `Conversation` that they make."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from lora_serve.api.http.body import count_nodes
from lora_serve.api.http.request_model import RequestModel, only
from lora_serve.errors import RequestError
from lora_serve.serving import limits
from lora_serve.text.chat_template import ONLY_TEXT, Conversation
from lora_serve.text.tokenizer import ChatOptions

FunctionName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,256}$")]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

# The hooks are Python functions, so that other threads get the GIL amid millions of numbers.
_decode_json = json.JSONDecoder(
    parse_float=lambda text: float(text), parse_int=lambda text: int(text)
).decode


class _MessageModel(RequestModel):
    """A part of a message. Clients send replies back with fields of their own, which it drops."""

    model_config = ConfigDict(extra="ignore")


def _require_text(part_type: Any) -> Any:
    if part_type != "text":
        raise ValueError(f"is {part_type!r:.40}, but {ONLY_TEXT}")
    return part_type


class TextPart(_MessageModel):
    """A part of a message's content."""

    type: Annotated[Literal["text"], BeforeValidator(_require_text)]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _refusal_as_text(cls, part: object) -> object:
        """Read a refusal, which OpenAI's models leave in a history, as what the assistant said."""
        if isinstance(part, dict) and part.get("type") == "refusal":
            return {"type": "text", "text": part.get("refusal")}
        return part


class FunctionCall(_MessageModel):
    """The function of a tool call, and its arguments."""

    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(_MessageModel):
    """A call that the assistant made earlier."""

    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(_MessageModel):
    """One turn of a conversation."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)] = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None
    function_call: Annotated[Any, only(None)] = None
    audio: Annotated[Any, only(None)] = None


class FunctionDefinition(RequestModel):
    """A function, and the JSON schema of its arguments."""

    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    type: Literal["function"] = Field("function", exclude=True)
    """Open WebUI repeats the tool's type here. The template does not get it."""


class Tool(RequestModel):
    """A function that is offered to the model."""

    type: Literal["function"]
    function: FunctionDefinition


class ConversationRequest(RequestModel):
    """The fields that shape a chat's prompt."""

    messages: list[Message] = Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field([], max_length=limits.MAX_TOOLS, fail_fast=True)
    add_generation_prompt: bool | None = None
    """The default is true, unless the final message is to be continued."""
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field({})
    reasoning_effort: ReasoningEffort | None = None

    def conversation(self, *, with_tools: bool) -> Conversation:
        """Return the conversation as plain data. The work grows with the body's size."""
        messages = [_as_plain(message) for message in self.messages]
        calls = [call for message in messages for call in message.get("tool_calls", ())]
        _parse_arguments([call["function"] for call in calls])
        tools = [tool.model_dump(exclude_unset=True) for tool in self.tools] if with_tools else []

        add_generation_prompt = self.add_generation_prompt
        if add_generation_prompt is None:
            add_generation_prompt = not self.continue_final_message
        options = ChatOptions(
            add_generation_prompt=add_generation_prompt,
            continue_final_message=self.continue_final_message,
            variables=self.chat_template_kwargs,
        )
        return Conversation(messages, tools, options, reasoning_effort=self.reasoning_effort)


def _as_plain(message: Message) -> dict[str, Any]:
    fields = message.model_dump(exclude_none=True)
    if not message.tool_calls:
        del fields["tool_calls"]
    return fields


def _parse_arguments(functions: Sequence[dict[str, Any]]) -> None:
    """Replace each call's arguments by the object that templates expect, unless it is cut short."""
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
