"""Anthropic's message, and the events of its stream."""

import json
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from pydantic_core import from_json

from lora_serve.api.anthropic.protocol import MessagesRequest
from lora_serve.api.blocks import Block, BlockFormatter
from lora_serve.api.http.json_pieces import Fields, LazyArray, built_if_small
from lora_serve.api.http.sse import NamedEvent
from lora_serve.serving.generation import Generation
from lora_serve.serving.inputs import RequestInfo
from lora_serve.text.output_processor import Finish
from lora_serve.text.parts import Reasoning, Text, ToolCall

_SIGNATURE = "unsigned"
"""Nothing checks a signature, but clients send back only the thinking that has one."""
_DELTAS = {
    Text: ("text_delta", "text"),
    Reasoning: ("thinking_delta", "thinking"),
    ToolCall: ("input_json_delta", "partial_json"),
}
"""For each kind of block, the type of its deltas and the field that holds the piece."""


class MessageFormatter(BlockFormatter):
    """Writes a reply as a message with content blocks."""

    def __init__(self, request: MessagesRequest, info: RequestInfo, generation: Generation) -> None:
        super().__init__(generation)
        self._is_limited_by_context = self.choice.request.max_tokens < request.max_tokens
        self._head = {
            "id": f"msg_{info.request_id}",
            "type": "message",
            "role": "assistant",
            "model": request.model,
        }

    def reply_started(self) -> Iterator[object]:
        usage = self._usage() | {"output_tokens": 0, "output_tokens_details": None}
        no_ending = {"stop_reason": None, "stop_sequence": None}
        message: dict[str, Any] = {**self._head, "content": [], **no_ending, "usage": usage}
        yield _event("message_start", message=message)

    def block_started(self, block: Block) -> Iterator[object]:
        yield _event("content_block_start", index=block.index, content_block=_content(block))

    def block_grew(self, block: Block, piece: str) -> Iterator[object]:
        delta_type, name = _DELTAS[type(block.first)]
        delta = {"type": delta_type, name: piece}
        yield _event("content_block_delta", index=block.index, delta=delta)

    def block_ended(self, block: Block) -> Iterator[object]:
        if isinstance(block.first, Reasoning):
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            yield _event("content_block_delta", index=block.index, delta=delta)
        yield _event("content_block_stop", index=block.index)

    def reply_ended(self, finish: Finish) -> Iterator[object]:
        yield _event("message_delta", delta=self._ending(finish), usage=self._usage())
        yield _event("message_stop")

    def failure_events(self, body: Fields) -> Iterable[object]:
        return [NamedEvent("error", body)]

    def whole_reply(self, finish: Finish) -> object:
        return built_if_small(self.size(), partial(self._message, finish))

    def _message(self, finish: Finish) -> Fields:
        content = LazyArray(map(_content, self.blocks), batch_size=1)
        return {**self._head, "content": content, **self._ending(finish), "usage": self._usage()}

    def _ending(self, finish: Finish) -> Fields:
        reason = self._stop_reason(finish)
        stop_sequence = finish.stop_string if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": stop_sequence}

    def _stop_reason(self, finish: Finish) -> str:
        if finish.awaits_results:
            calls = [block for block in self.blocks if isinstance(block.first, ToolCall)]
            are_readable = all(not call.is_cut and _read_input(call) is not None for call in calls)
            # With "tool_use", the client would run a broken call on a part of its input.
            return "tool_use" if are_readable else "schema_enforcement_failed"
        if finish.reason == "length":
            return "model_context_window_exceeded" if self._is_limited_by_context else "max_tokens"
        return "end_turn" if finish.stop_string is None else "stop_sequence"

    def _usage(self) -> Fields:
        """Return the counts. In this protocol, `input_tokens` leaves out the cached ones."""
        choice = self.choice
        return {
            "input_tokens": len(choice.request.prompt_token_ids) - choice.num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": choice.num_cached_tokens,
            "output_tokens": choice.num_output_tokens,
            "output_tokens_details": {"thinking_tokens": choice.num_reasoning_tokens},
        }


def _event(name: str, **fields: object) -> NamedEvent:
    return NamedEvent(name, {"type": name, **fields})


def _content(block: Block) -> Fields:
    """Return a content block with all that it holds so far."""
    payload = block.payload()
    match block.first:
        case ToolCall(name=name, id=call_id):
            values = _read_input(block) or {}
            return {"type": "tool_use", "id": call_id, "name": name, "input": values}
        case Reasoning():
            signature = _SIGNATURE if payload else ""
            return {"type": "thinking", "thinking": payload, "signature": signature}
        case Text():
            return {"type": "text", "text": payload}


def _read_input(call: Block) -> Fields | None:
    """Return a call's arguments as an object, or None if none can be made of them.

    Of a cut call it keeps the values that are whole, as the client does with a stream.
    """
    try:
        values = from_json(call.payload(), allow_partial=True)
        json.dumps(values, allow_nan=False)  # 1e999 is JSON, but its float cannot be written.
    except ValueError:
        return None
    return values
