"""The parts of a reply: its reasoning, its text and its tool calls."""

from collections.abc import Iterable
from dataclasses import dataclass, replace


@dataclass(slots=True)
class Text:
    """More of the answer. Never empty."""

    text: str


@dataclass(slots=True)
class Reasoning:
    """More of the thinking, without its tags. Never empty, and only with a reasoning parser."""

    text: str


@dataclass(slots=True)
class ToolCall:
    """A call, or in a stream more of one. A call's pieces follow one another without a gap."""

    position: int
    """Which of the reply's calls this is."""
    arguments: str
    """JSON text. A call's pieces join to an object, unless `Finish.has_cut_call` says otherwise."""
    name: str | None = None
    """Only in a call's first piece."""
    id: str | None = None
    """Only in a call's first piece. Every chat template takes it back."""


Part = Text | Reasoning | ToolCall


def text_of(parts: Iterable[Part]) -> str:
    return "".join(part.text for part in parts if isinstance(part, Text))


def reasoning_of(parts: Iterable[Part]) -> str:
    return "".join(part.text for part in parts if isinstance(part, Reasoning))


def calls_of(parts: Iterable[Part]) -> list[ToolCall]:
    return [part for part in parts if isinstance(part, ToolCall)]


def payload_of(part: Part) -> str:
    """Return the text that the model wrote of a part."""
    return part.arguments if isinstance(part, ToolCall) else part.text


def continues(earlier: Part, part: Part) -> bool:
    """Tell whether a part is more of the one before it."""
    return type(part) is type(earlier) and not (isinstance(part, ToolCall) and part.name)


class JoinedParts:
    """Collects parts, and joins each to the one before it if it continues that one."""

    def __init__(self) -> None:
        self._firsts: list[Part] = []
        self._payloads: list[bytearray] = []
        """In UTF-8, where a list of small strings would take many times the memory."""

    def add(self, part: Part) -> None:
        payload = payload_of(part).encode()
        if self._firsts and continues(self._firsts[-1], part):
            self._payloads[-1] += payload
        elif payload or isinstance(part, ToolCall):
            self._firsts.append(part)
            self._payloads.append(bytearray(payload))

    def __len__(self) -> int:
        return len(self._firsts)

    def parts(self) -> list[Part]:
        return list(map(_with_payload, self._firsts, self._payloads))


def _with_payload(part: Part, payload: bytearray) -> Part:
    if isinstance(part, ToolCall):
        return replace(part, arguments=payload.decode())
    return replace(part, text=payload.decode())
