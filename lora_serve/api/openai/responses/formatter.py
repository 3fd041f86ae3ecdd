"""OpenAI's response, and the events of its stream."""

import itertools
import secrets
import time
from collections.abc import Callable, Iterator
from functools import partial

from lora_serve.api.blocks import Block, BlockFormatter
from lora_serve.api.http.json_pieces import Fields, LargeJson, LazyArray, is_large
from lora_serve.api.http.sse import NamedEvent
from lora_serve.api.openai.responses.protocol import ResponseRequest
from lora_serve.serving.generation import Generation
from lora_serve.serving.inputs import RequestInfo
from lora_serve.text.output_processor import Finish
from lora_serve.text.parts import Reasoning, Text, ToolCall

_ID_PREFIXES = {Text: "msg", Reasoning: "rs", ToolCall: "fc"}
_EVENT_PREFIXES = {
    Text: "response.output_text",
    Reasoning: "response.reasoning_text",
    ToolCall: "response.function_call_arguments",
}


class ResponseFormatter(BlockFormatter):
    """Writes a reply as a response, whose output has an item for each block."""

    def __init__(self, request: ResponseRequest, info: RequestInfo, generation: Generation) -> None:
        super().__init__(generation)
        self._request = request
        self._is_request_large = info.is_large
        self._id = f"resp_{info.request_id}"
        self._created_at = int(time.time())
        # Clients drop an item whose id they have seen, and may repeat their own request id.
        self._item_id_stem = secrets.token_hex(12)
        self._sequence_numbers = itertools.count()

    def reply_started(self) -> Iterator[object]:
        begun = partial(self._response, "in_progress")
        yield self._response_event("response.created", begun)
        yield self._response_event("response.in_progress", begun)

    def block_started(self, block: Block) -> Iterator[object]:
        item = self._item(block, "in_progress")
        yield self._event("response.output_item.added", output_index=block.index, item=item)
        if not isinstance(block.first, ToolCall):
            part = _content_part(block)
            yield self._event("response.content_part.added", **self._place(block), part=part)

    def block_grew(self, block: Block, piece: str) -> Iterator[object]:
        yield self._payload_event(block, "delta", delta=piece)

    def block_ended(self, block: Block) -> Iterator[object]:
        if isinstance(block.first, ToolCall):
            call = {"name": block.first.name, "arguments": block.payload()}
            yield self._payload_event(block, "done", **call)
        else:
            yield self._payload_event(block, "done", text=block.payload())
            part = _content_part(block)
            yield self._event("response.content_part.done", **self._place(block), part=part)
        item = self._ended_item(block)
        yield self._event("response.output_item.done", output_index=block.index, item=item)

    def reply_ended(self, finish: Finish) -> Iterator[object]:
        ended = partial(self._ended_response, finish)
        yield self._response_event(f"response.{_status(finish)}", ended)

    def failure_events(self, body: Fields) -> Iterator[object]:
        """Tell of a failure in both ways. OpenAI's client raises at an event with an `error`."""
        error = body["error"]
        details = {name: error[name] for name in ("code", "message", "param")}
        yield self._event("error", **details, error=error)
        cause = {"code": "server_error", "message": error["message"]}
        yield self._response_event(
            "response.failed", partial(self._response, "failed", error=cause)
        )

    def whole_reply(self, finish: Finish) -> object:
        return self._built(partial(self._ended_response, finish))

    def _event(self, name: str, /, **fields: object) -> NamedEvent:
        number = next(self._sequence_numbers)
        return NamedEvent(name, {"type": name, "sequence_number": number, **fields})

    def _payload_event(self, block: Block, stage: str, **fields: object) -> NamedEvent:
        if isinstance(block.first, Text):
            fields["logprobs"] = []
        name = f"{_EVENT_PREFIXES[type(block.first)]}.{stage}"
        return self._event(name, **self._place(block), **fields)

    def _response_event(self, name: str, response: Callable[[], Fields]) -> NamedEvent:
        head = {"type": name, "sequence_number": next(self._sequence_numbers)}
        return NamedEvent(name, self._built(lambda: {**head, "response": response()}))

    def _built(self, build: Callable[[], Fields]) -> object:
        """Build a value that holds a response, off the loop if that or the request is large."""
        return LargeJson(build) if self._is_request_large or is_large(self.size()) else build()

    def _place(self, block: Block) -> Fields:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if isinstance(block.first, ToolCall) else place | {"content_index": 0}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[type(block.first)]}_{self._item_id_stem}{block.index}"

    def _item(self, block: Block, status: str) -> Fields:
        item = {"id": self._item_id(block), "status": status}
        if isinstance(block.first, ToolCall):
            call = {"call_id": block.first.id, "name": block.first.name}
            return {"type": "function_call", **item, **call, "arguments": block.payload()}
        content = [] if status == "in_progress" else [_content_part(block)]
        if isinstance(block.first, Reasoning):
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}

    def _ended_item(self, block: Block) -> Fields:
        return self._item(block, "incomplete" if block.is_cut else "completed")

    def _ended_response(self, finish: Finish) -> Fields:
        status = _status(finish)
        return self._response(
            status,
            incomplete_details={"reason": "max_output_tokens"} if status == "incomplete" else None,
            output=LazyArray(map(self._ended_item, self.blocks), batch_size=1),
            usage=self._usage(),
        )

    def _response(self, status: str, **outcome: object) -> Fields:
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created_at,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            **_settings(self._request),
            **outcome,
        }

    def _usage(self) -> Fields:
        choice = self.choice
        num_prompt_tokens = len(choice.request.prompt_token_ids)
        cached = {"cached_tokens": choice.num_cached_tokens, "cache_write_tokens": 0}
        return {
            "input_tokens": num_prompt_tokens,
            "input_tokens_details": cached,
            "output_tokens": choice.num_output_tokens,
            "output_tokens_details": {"reasoning_tokens": choice.num_reasoning_tokens},
            "total_tokens": num_prompt_tokens + choice.num_output_tokens,
        }


def _status(finish: Finish) -> str:
    return "incomplete" if finish.reason == "length" else "completed"


def _content_part(block: Block) -> Fields:
    if isinstance(block.first, Reasoning):
        return {"type": "reasoning_text", "text": block.payload()}
    return {"type": "output_text", "text": block.payload(), "annotations": [], "logprobs": []}


def _settings(request: ResponseRequest) -> Fields:
    """Return the fields in which a response repeats its request.

    Of the tools it has what the prompt has, so the context's length bounds the work.
    """
    choice = request.tool_choice
    offered = [] if choice == "none" else request.tools
    tools = ({"type": "function", **tool.as_tool()["function"]} for tool in offered)
    return {
        "model": request.model,
        "instructions": request.instructions,
        "max_output_tokens": request.max_output_tokens,
        "temperature": request.temperature,
        "top_p": request.top_p,
        "tools": LazyArray(tools, batch_size=1),
        "tool_choice": choice if isinstance(choice, str) else choice.model_dump(),
        "parallel_tool_calls": request.parallel_tool_calls,
        "text": {"format": request.text.format.model_dump(by_alias=True, exclude_unset=True)},
        "reasoning": {"effort": request.reasoning.effort},
        "metadata": request.metadata,
        "store": False,
        "truncation": "disabled",
    }
