"""The items of a request's `input`, and the chat messages that they make."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, get_args

from pydantic import AliasChoices, Field

from lora_serve.api.http.request_model import HistoryModel, of_types
from lora_serve.api.transcript import Transcript
from lora_serve.text.chat_template import ONLY_TEXT

_TextType = Literal["input_text", "output_text", "reasoning_text", "summary_text", "refusal"]
_ITEM_TYPES = ("message", "reasoning", "function_call", "function_call_output")
_ONLY_WHOLE_ITEMS = (
    "only messages, reasoning, and the calls and outputs of functions are served; "
    "nothing is stored, so send each in full, as clients do if store is false"
)


class ItemText(HistoryModel):
    """A part of an item's text."""

    type: _TextType
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


_Parts = Annotated[
    list[Annotated[ItemText, of_types(get_args(_TextType), ONLY_TEXT)]], Field(fail_fast=True)
]


class MessageItem(HistoryModel):
    """A message. Clients often leave out its type."""

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | _Parts


class ReasoningItem(HistoryModel):
    """What the assistant thought. Without the text itself, its summary stands in."""

    type: Literal["reasoning"]
    content: _Parts = Field([])
    summary: _Parts = Field([])


class FunctionCallItem(HistoryModel):
    """A call that the assistant made."""

    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class FunctionOutputItem(HistoryModel):
    """What a call gave."""

    type: Literal["function_call_output"]
    call_id: str
    output: str | _Parts


Item = Annotated[
    MessageItem | ReasoningItem | FunctionCallItem | FunctionOutputItem,
    Field(discriminator="type"),
    of_types(_ITEM_TYPES, _ONLY_WHOLE_ITEMS, default="message"),
]


def chat_messages(instructions: str | None, items: str | Sequence[Item]) -> list[dict[str, Any]]:
    """Return the messages of a `Conversation`. The work grows with the body's size."""
    if isinstance(items, str):
        items = [MessageItem(role="user", content=items)]
    transcript = Transcript("input")
    if instructions:
        transcript.add_text("system", [instructions])
    for item in items:
        _add_item(transcript, item)
    return transcript.messages()


def _add_item(transcript: Transcript, item: Item) -> None:
    """Add an item. Only the assistant's neighbouring items are joined: they were one reply."""
    match item:
        case MessageItem():
            if item.role != "assistant":
                transcript.begin(item.role)
            transcript.add_text(item.role, _texts(item.content))
        case ReasoningItem():
            transcript.add_reasoning(_texts(item.content or item.summary))
        case FunctionCallItem():
            transcript.add_call(item.call_id, item.name, item.arguments)
        case FunctionOutputItem():
            transcript.add_result(item.call_id, _texts(item.output))


def _texts(content: str | Sequence[ItemText]) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [part.text for part in content]
