"""Anthropic's messages and their blocks, and the chat messages that they make."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from lora_serve.api.http.request_model import HistoryModel, of_types
from lora_serve.api.transcript import Transcript
from lora_serve.errors import RequestError
from lora_serve.text.chat_template import ONLY_TEXT

_ERROR_PREFIX = "Error: "


class TextBlock(HistoryModel):
    """A part of a message, of the system prompt or of a result."""

    type: Literal["text"]
    text: str


_OnlyText = Annotated[TextBlock, of_types(["text"], ONLY_TEXT)]
Texts = str | Annotated[list[_OnlyText], Field(fail_fast=True)]


class ThinkingBlock(HistoryModel):
    """What the assistant thought. A redacted block has nothing to read, and is left out."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(HistoryModel):
    """A call that the assistant made."""

    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResultBlock(HistoryModel):
    """What a call gave."""

    type: Literal["tool_result"]
    tool_use_id: str
    content: Texts = ""
    is_error: bool = False


_BLOCKS_OF_ROLE = {
    "system": ("text",),
    "user": ("text", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
}
_Block = Annotated[
    TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock,
    Field(discriminator="type"),
    of_types(
        {*_BLOCKS_OF_ROLE["user"], *_BLOCKS_OF_ROLE["assistant"]},
        "only text, thinking, and the calls and results of functions are served",
    ),
]


class InputMessage(HistoryModel):
    """A turn, or a part of one: neighbours of one role are joined."""

    role: Literal["system", "user", "assistant"]
    content: str | Annotated[list[_Block], Field(fail_fast=True)]


def chat_messages(system: Texts, messages: Sequence[InputMessage]) -> list[dict[str, Any]]:
    """Return the messages of a `Conversation`. The work grows with the body's size."""
    transcript = Transcript("messages")
    if system:
        transcript.add_text("system", _texts(system))
    for position, message in enumerate(messages):
        if isinstance(message.content, str):
            transcript.add_text(message.role, [message.content])
            continue
        if not message.content:
            transcript.add_text(message.role, [])
        for block in message.content:
            if block.type not in _BLOCKS_OF_ROLE[message.role]:
                param = f"messages[{position}]"
                raise RequestError(
                    f"{param} has the role {message.role}, and cannot hold {block.type}", param
                )
            _add_block(transcript, message.role, block)
    return transcript.messages()


def _add_block(transcript: Transcript, role: str, block: _Block) -> None:
    match block:
        case TextBlock():
            transcript.add_text(role, [block.text])
        case ThinkingBlock():
            transcript.add_reasoning([block.thinking])
        case ToolUseBlock():
            transcript.add_call(block.id, block.name, block.input)
        case ToolResultBlock():
            texts = _texts(block.content) or [""]
            if block.is_error:  # Templates have no field for this.
                texts[0] = _ERROR_PREFIX + texts[0]
            transcript.add_result(block.tool_use_id, texts)


def _texts(content: Texts) -> list[str]:
    return [content] if isinstance(content, str) else [block.text for block in content]
