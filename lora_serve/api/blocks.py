"""Replies that are a list of blocks: Anthropic's content, and the output of OpenAI's Responses."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from pydantic_core import from_json

from lora_serve.api.http.json_pieces import CHARACTERS_PER_TOKEN
from lora_serve.serving.choice import Delta
from lora_serve.serving.generation import Generation
from lora_serve.text.output_processor import Finish
from lora_serve.text.parts import Part, Text, ToolCall, continues, payload_of

_TOKENS_PER_BLOCK = 4
"""Writing a block's own fields costs about as much as writing those of this many tokens."""


@dataclass(slots=True)
class Block:
    """A run of reasoning, a run of text, or one tool call."""

    index: int
    first: Part
    """Gives its kind, and a call's name and id."""
    pieces: list[str] = field(default_factory=list)
    is_cut: bool = False
    """Whether a limit ended its text, or its arguments are no whole JSON. Known once it ends."""

    def end(self, finish: Finish | None) -> None:
        """Note that it is over. The reply's last block gets the `finish`."""
        if isinstance(self.first, ToolCall):
            self.is_cut = not _is_json(self.payload())
        else:
            self.is_cut = finish is not None and finish.reason == "length"

    def payload(self) -> str:
        """Return its text so far, or a call's arguments."""
        return "".join(self.pieces)

    def size(self) -> int:
        """Estimate the work of writing it, in tokens."""
        return _TOKENS_PER_BLOCK + sum(map(len, self.pieces)) // CHARACTERS_PER_TOKEN


class BlockFormatter(ABC):
    """The `ReplyFormatter` of a generation with one choice. A protocol spells each event.

    A block ends before the next begins. A reply has at least one, since clients read the first.
    """

    terminator = b""

    def __init__(self, generation: Generation) -> None:
        (self.choice,) = generation.choices
        self.blocks: list[Block] = []

    @abstractmethod
    def reply_started(self) -> Iterable[object]: ...

    @abstractmethod
    def block_started(self, block: Block) -> Iterable[object]: ...

    @abstractmethod
    def block_grew(self, block: Block, piece: str) -> Iterable[object]: ...

    @abstractmethod
    def block_ended(self, block: Block) -> Iterable[object]: ...

    @abstractmethod
    def reply_ended(self, finish: Finish) -> Iterable[object]: ...

    @abstractmethod
    def whole_reply(self, finish: Finish) -> object:
        """Return the JSON value of a reply that is not streamed, once `blocks` is complete."""

    def events(self, delta: Delta) -> Iterator[object]:
        if delta.is_first:
            yield from self.reply_started()
        for part in self._parts_of(delta):
            if not (self.blocks and continues(self.blocks[-1].first, part)):
                if self.blocks:
                    self.blocks[-1].end(None)
                    yield from self.block_ended(self.blocks[-1])
                self.blocks.append(Block(len(self.blocks), part))
                yield from self.block_started(self.blocks[-1])
            if piece := payload_of(part):
                self.blocks[-1].pieces.append(piece)
                yield from self.block_grew(self.blocks[-1], piece)
        if delta.finish:
            self.blocks[-1].end(delta.finish)
            yield from self.block_ended(self.blocks[-1])
            yield from self.reply_ended(delta.finish)

    def closing_events(self) -> Iterable[object]:
        return []

    def whole(self, deltas: Sequence[Delta]) -> object:
        (delta,) = deltas
        assert delta.finish
        parts = self._parts_of(delta)
        self.blocks = [Block(index, part, [payload_of(part)]) for index, part in enumerate(parts)]
        for block in self.blocks:
            block.end(delta.finish if block is self.blocks[-1] else None)
        return self.whole_reply(delta.finish)

    def size(self) -> int:
        """Estimate the work of writing all the blocks, in tokens."""
        return sum(block.size() for block in self.blocks)

    def _parts_of(self, delta: Delta) -> Sequence[Part]:
        is_empty_reply = delta.finish and not delta.parts and not self.blocks
        return [Text("")] if is_empty_reply else delta.parts


def _is_json(text: str) -> bool:
    try:
        from_json(text, allow_inf_nan=False)
    except ValueError:
        return False
    return True
