"""OpenAI's messages and tools, and the `Conversation` that they make."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from lora_serve.api.functions import FunctionDefinition, check_arguments
from lora_serve.api.http.request_model import HistoryModel, RequestModel, only
from lora_serve.serving import limits
from lora_serve.text.chat_template import ONLY_TEXT, Conversation
from lora_serve.text.tokenizer import ChatOptions

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def _require_text(part_type: Any) -> Any:
    if part_type != "text":
        raise ValueError(f"is {part_type!r:.40}, but {ONLY_TEXT}")
    return part_type


class TextPart(HistoryModel):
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


class FunctionCall(HistoryModel):
    """The function of a tool call, and its arguments."""

    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(HistoryModel):
    """A call that the assistant made earlier."""

    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(HistoryModel):
    """One turn of a conversation."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)] = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    """vLLM's newer name for `reasoning_content`. Other servers' objects are dropped."""
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None
    function_call: Annotated[Any, only(None)] = None
    audio: Annotated[Any, only(None)] = None


class ChatFunction(FunctionDefinition):
    """The function of a tool."""

    type: Literal["function"] = "function"
    """Open WebUI repeats the tool's type here. The template does not get it."""


class Tool(RequestModel):
    """A function that is offered to the model."""

    type: Literal["function"]
    function: ChatFunction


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
        check_arguments(messages, "messages")
        tools = [tool.function.as_tool() for tool in self.tools] if with_tools else []
        options = ChatOptions.of(
            self.add_generation_prompt, self.continue_final_message, self.chat_template_kwargs
        )
        return Conversation(messages, tools, options, reasoning_effort=self.reasoning_effort)


def _as_plain(message: Message) -> dict[str, Any]:
    fields = message.model_dump(exclude_none=True, exclude={"reasoning"})
    if isinstance(message.reasoning, str):
        fields.setdefault("reasoning_content", message.reasoning)
    if not message.tool_calls:
        del fields["tool_calls"]
    return fields
