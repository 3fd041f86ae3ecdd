"""Finding a reply's think block as it arrives."""

from enum import Enum, auto
from typing import NamedTuple

from lora_serve.text.stops import safe_length
from lora_serve.text.vocabulary import Vocabulary


class ThinkTags(NamedTuple):
    """The tags around a model's thinking."""

    opener: str
    closer: str
    padding: str = ""
    """Between the closer and the answer."""

    def close(self, prompt: str) -> str:
        """Close the block that a prompt leaves open, as a template does when thinking is off."""
        line_break = "\n" if self.padding else ""
        return f"{prompt}{line_break}{self.closer}{self.padding}"


THINK = ThinkTags("<think>", "</think>", "\n\n")
CHANNEL = ThinkTags("<|channel>thought", "<channel|>")
BRACKETS = ThinkTags("[THINK]", "[/THINK]")

REASONING_PARSERS = {
    "deepseek_r1": THINK,
    "gemma4": CHANNEL,
    "mistral": BRACKETS,
    "qwen3": THINK,
}
"""By vLLM's names."""


class Thinking(Enum):
    """Where a prompt leaves the model."""

    OPEN = auto()
    """Inside a think block."""
    POSSIBLE = auto()
    """Free to begin its reply with one."""
    OVER = auto()
    """Past the block, or told to have none."""


def own_think_tags(vocabulary: Vocabulary) -> ThinkTags:
    """Return the tags that a model has tokens for, or else the usual ones."""
    for tags in (CHANNEL, BRACKETS):
        if vocabulary.token_id(tags.closer) is not None:
            return tags
    return THINK


def thinking_after(prompt: str, tags: ThinkTags, begun_reply: str = "") -> Thinking:
    """Tell where a prompt leaves the model. It ends with `begun_reply`, if that is continued."""
    ending = prompt.rstrip()
    begun_reply = begun_reply.strip()
    if tags.closer in begun_reply:
        return Thinking.OVER
    before_reply = ending.removesuffix(begun_reply).rstrip()
    if before_reply.endswith(tags.opener) or begun_reply.startswith(tags.opener):
        return Thinking.OPEN
    return Thinking.OVER if begun_reply or ending.endswith(tags.closer) else Thinking.POSSIBLE


class ThinkSplitter:
    """Splits a reply into the think block that it may begin with, and the answer that follows.

    With `strips_tags`, the tags and the whitespace on both sides of each are dropped. Otherwise the
    two texts join to the reply as it was. `is_open` says that the prompt has opened the block.
    """

    def __init__(self, tags: ThinkTags, *, is_open: bool, strips_tags: bool) -> None:
        self._tags = tags
        self._strips_tags = strips_tags
        self._read = self._read_thinking if is_open else self._read_start
        self._is_after_tag = is_open
        self._spaces: list[str] = []
        """Whitespace that is held back, since a tag may follow it."""
        self._tag_start = ""
        self._num_characters = 0
        self.block_length = 0
        """How many of the reply's characters so far belong to the block, with its tags."""

    def add(self, text: str, *, final: bool = False) -> tuple[str, str]:
        """Return the new thinking, and the new text of the answer."""
        self._num_characters += len(text)
        text = self._tag_start + text
        self._tag_start = ""
        return self._read(text, final)

    def _read_start(self, text: str, final: bool) -> tuple[str, str]:
        """Read until it shows whether the reply begins with the opener."""
        opener = self._tags.opener
        visible = text.lstrip()
        self._spaces.append(text[: len(text) - len(visible)])
        if visible.startswith(opener):
            head = self._pass_tag(opener)
            self._read = self._read_thinking
            thinking, answer = self._read(visible[len(opener) :], final)
            return head + thinking, answer
        if opener.startswith(visible) and not final:
            self._tag_start = visible
            return "", ""
        self._read = self._read_answer
        return "", self._release_spaces() + visible

    def _read_thinking(self, text: str, final: bool) -> tuple[str, str]:
        closer = self._tags.closer
        inside, found, rest = text.partition(closer)
        self.block_length = self._num_characters - len(rest)
        if not found and not final:
            end = safe_length(inside, [closer])
            self._tag_start = inside[end:]
            inside = inside[:end]
        inside = self._strip_after_tag(inside)
        visible = inside.rstrip()
        thinking = self._release_spaces() + visible if visible else ""
        self._spaces.append(inside[len(visible) :])
        if not found:
            return thinking + (self._pass_tag("") if final else ""), ""
        thinking += self._pass_tag(closer)
        self._read = self._read_answer
        return thinking, self._strip_after_tag(rest)

    def _read_answer(self, text: str, final: bool) -> tuple[str, str]:
        return "", self._strip_after_tag(text)

    def _pass_tag(self, tag: str) -> str:
        """Return what is shown of a tag, and of the whitespace before it."""
        spaces = self._release_spaces()
        self._is_after_tag = True
        return "" if self._strips_tags else spaces + tag

    def _strip_after_tag(self, text: str) -> str:
        if self._strips_tags and self._is_after_tag:
            text = text.lstrip()
            self._is_after_tag = not text
        return text

    def _release_spaces(self) -> str:
        spaces = "".join(self._spaces)
        self._spaces = []
        return spaces
