"""Rewrites of a conversation's messages, each into a form that more chat templates take."""

import hashlib
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

from lora_serve.sandbox.content_parts import join_parts
from lora_serve.text.calls.formats import CallFormat
from lora_serve.text.calls.values import arguments_object, as_json
from lora_serve.text.reasoning import CHANNEL
from lora_serve.text.tokenizer import Json
from lora_serve.text.tool_calls import short_call_id

TOOLS_HEADING = "You can call these functions:"
_HOW_TO_CALL = "When one of them helps, reply with only its call, in this form:"
_AFTER_RESULT = "Now answer in words, or call another function if you must."
"""Without this, a model that was not trained on tools tends to call again."""
_EXAMPLE_CALL = ("function_name", {"parameter": "value"})
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


def with_plain_text(message: Json) -> Json:
    content = message["content"]
    return message if isinstance(content, str) else {**message, "content": join_parts(content)}


def developer_as_system(message: Json) -> Json:
    return {**message, "role": "system"} if message["role"] == "developer" else message


def with_reasoning_as(key: str, message: Json) -> Json:
    has_reasoning = "reasoning_content" in message
    return {**message, key: message["reasoning_content"]} if has_reasoning else message


def with_arguments_as_objects(message: Json) -> Json:
    return _with_arguments(message, arguments_object)


def with_arguments_as_text(message: Json) -> Json:
    def as_text(arguments: str | Json) -> str:
        return (arguments or "{}") if isinstance(arguments, str) else as_json(arguments)

    return _with_arguments(message, as_text)


def _with_arguments(message: Json, convert: Callable[[str | Json], str | Json]) -> Json:
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        function = {**call["function"], "arguments": convert(call["function"]["arguments"])}
        calls.append({**call, "function": function})
    return {**message, "tool_calls": calls}


def with_short_call_ids(message: Json) -> Json:
    """Give a message the ids of nine letters and digits that Mistral's templates demand."""
    fitted = dict(message)
    if "tool_calls" in message:
        calls = message["tool_calls"]
        fitted["tool_calls"] = [{**call, "id": _shorten(call["id"])} for call in calls]
    if message["role"] == "tool":
        fitted["tool_call_id"] = _shorten(message.get("tool_call_id", ""))
    return fitted


def _shorten(call_id: str) -> str:
    """Return a short id. A call and its result get the same one, in every request."""
    if _SHORT_ID.fullmatch(call_id):
        return call_id
    return short_call_id(hashlib.sha256(call_id.encode()).digest())


def text_beside_calls_as_reasoning(message: Json) -> Json:
    """Move the text of a message with calls to its reasoning, which is printed before the calls."""
    if "tool_calls" not in message or not message["content"]:
        return message
    text = join_parts(message["content"])
    for tag in (CHANNEL.opener, CHANNEL.closer):  # Without a parser, the text holds the thinking.
        text = text.replace(tag, "")
    texts = [message.get("reasoning_content", ""), text.strip()]
    return {**message, "content": "", "reasoning_content": "\n".join(filter(None, texts))}


def one_call_to_a_turn(messages: Sequence[Json]) -> Iterator[Json]:
    """Split each message with several calls, and put each call's result right after it."""
    for message, results in _with_their_results(messages):
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            yield from (message, *results)
            continue
        by_id: defaultdict[str, deque[Json]] = defaultdict(deque)
        for result in results:
            by_id[result.get("tool_call_id", "")].append(result)
        for position, call in enumerate(calls):
            rest = {"role": "assistant", "content": ""} if position else message
            yield {**rest, "tool_calls": [call]}
            if by_id[call["id"]]:
                yield by_id[call["id"]].popleft()
        for unmatched in by_id.values():
            yield from unmatched


def _with_their_results(messages: Sequence[Json]) -> list[tuple[Json, list[Json]]]:
    turns: list[tuple[Json, list[Json]]] = []
    for message in messages:
        if message["role"] == "tool" and turns:
            turns[-1][1].append(message)
        else:
            turns.append((message, []))
    return turns


def calls_as_text(call_format: CallFormat, message: Json) -> Json:
    """Put a message's calls into its text, as the model would have written them."""
    if "tool_calls" not in message:
        return message
    functions = [call["function"] for call in message["tool_calls"]]
    calls = call_format.write([(f["name"], arguments_object(f["arguments"])) for f in functions])
    text = join_parts(message["content"]).rstrip()
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return {**rest, "content": f"{text}\n{calls}" if text else calls}


def result_as_text(message: Json) -> Json:
    if message["role"] != "tool":
        return message
    result = join_parts(message["content"])
    return {"role": "user", "content": f"The function returned: {result}\n\n{_AFTER_RESULT}"}


def offer_of(tools: Sequence[Json], call_format: CallFormat) -> str:
    """Return a text that lists the tools, and says how to call them."""
    listing = "\n".join(as_json(tool["function"]) for tool in tools)
    return f"{TOOLS_HEADING}\n{listing}\n\n{_HOW_TO_CALL}\n{call_format.write([_EXAMPLE_CALL])}"


def with_tools_as_text(
    messages: Sequence[Json], tools: Sequence[Json], call_format: CallFormat
) -> list[Json]:
    """Offer the tools at the start of the first message."""
    first, *others = messages
    content = f"{offer_of(tools, call_format)}\n\n{join_parts(first['content'])}"
    return [{**first, "content": content}, *others]


def with_tools_in_system_message(messages: Sequence[Json], tools: Sequence[Json]) -> list[Json]:
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": ""}, *messages]
    first, *others = messages
    return [{**first, "tools": as_json([tool["function"] for tool in tools])}, *others]


def in_alternation(messages: Sequence[Json], *, keeps_system: bool) -> list[Json]:
    """Join the neighbours of one role, and drop empty replies.

    System messages become the user's, but with `keeps_system` not those at the start.
    """
    kept = []
    for position, message in enumerate(map(developer_as_system, messages), 1):
        keeps_system = keeps_system and message["role"] == "system"
        if message["role"] == "system" and not keeps_system:
            message = {**message, "role": "user"}
        is_empty = not message["content"] and "tool_calls" not in message
        if not (is_empty and message["role"] == "assistant" and position < len(messages)):
            kept.append(message)

    joined = []
    for role, group in groupby(kept, key=lambda message: message["role"]):
        neighbours = list(group)
        if role == "tool" or len(neighbours) == 1:
            joined += neighbours
            continue
        texts = [join_parts(message["content"]) for message in neighbours]
        calls = [call for message in neighbours for call in message.get("tool_calls", ())]
        one = {**neighbours[-1], "content": "\n\n".join(filter(None, texts))}
        joined.append({**one, "tool_calls": calls} if calls else one)
    return joined
