"""The messages of a `Conversation`, from a protocol that spreads a turn over items or blocks."""

from collections.abc import Sequence
from typing import Any

from lora_serve.api.functions import check_arguments
from lora_serve.errors import RequestError
from lora_serve.serving import limits


class Transcript:
    """Collects a conversation piece by piece. Neighbouring pieces of one role make one message.

    `param` is the request's field that they come from, for errors to name.
    """

    def __init__(self, param: str) -> None:
        self._param = param
        self._messages: list[dict[str, Any]] = []

    def begin(self, role: str) -> None:
        """Begin a message, even if the last one has the same role."""
        if len(self._messages) == limits.MAX_MESSAGES:
            raise RequestError(
                f"{self._param} makes more than {limits.MAX_MESSAGES} messages", self._param
            )
        self._messages.append({"role": role, "content": []})

    def add_text(self, role: str, texts: Sequence[str]) -> None:
        self._message_of(role)["content"] += [{"type": "text", "text": text} for text in texts]

    def add_reasoning(self, texts: Sequence[str]) -> None:
        if any(texts):
            self._message_of("assistant").setdefault("reasoning_content", []).extend(texts)

    def add_call(self, call_id: str, name: str, arguments: str | dict[str, Any]) -> None:
        function = {"name": name, "arguments": arguments}
        call = {"id": call_id, "type": "function", "function": function}
        self._message_of("assistant").setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str, texts: Sequence[str]) -> None:
        self.begin("tool")
        self._messages[-1]["tool_call_id"] = call_id
        self.add_text("tool", texts)

    def messages(self) -> list[dict[str, Any]]:
        """Return the messages as a client of chat completions would send them."""
        if not self._messages:
            raise RequestError(f"{self._param} holds no message", self._param)
        messages = [_finished(message) for message in self._messages]
        check_arguments(messages, self._param)
        return messages

    def _message_of(self, role: str) -> dict[str, Any]:
        if not self._messages or self._messages[-1]["role"] != role:
            self.begin(role)
        return self._messages[-1]


def _finished(message: dict[str, Any]) -> dict[str, Any]:
    finished = dict(message)
    parts = message["content"]
    if len(parts) <= 1:
        finished["content"] = parts[0]["text"] if parts else ""
    if "reasoning_content" in message:
        finished["reasoning_content"] = "\n".join(message["reasoning_content"])
    return finished
