"""Splitting a reply's text into its parts as it arrives."""

from lora_serve.text.calls.parser import ToolParser
from lora_serve.text.output_processor import Finish
from lora_serve.text.parts import JoinedParts, Part, Reasoning, Text
from lora_serve.text.reasoning import ThinkSplitter


class ReplyParser:
    """Takes the think block off a reply, and finds the calls in the rest.

    So a call that is drafted while thinking is never a call. Unless `returns_reasoning`, the block
    stays in the text.
    """

    def __init__(
        self,
        think_splitter: ThinkSplitter | None = None,
        tool_parser: ToolParser | None = None,
        *,
        returns_reasoning: bool = False,
    ) -> None:
        self._think_splitter = think_splitter
        self._tool_parser = tool_parser
        self._thinking_part = Reasoning if returns_reasoning else Text

    @property
    def reasoning_length(self) -> int:
        """How many of the reply's first characters have been returned as reasoning, or its tags."""
        splitter = self._think_splitter
        return splitter.block_length if splitter and self._thinking_part is Reasoning else 0

    def add(self, text: str, finish: Finish | None = None) -> list[Part]:
        """Return the parts that this text adds, in order. The last text comes with the `finish`."""
        if not self._think_splitter and not self._tool_parser:
            return [Text(text)] if text else []
        parts: list[Part] = []
        if self._think_splitter:
            thinking, text = self._think_splitter.add(text, final=finish is not None)
            parts.append(self._thinking_part(thinking))
        parts += self._tool_parser.add(text) if self._tool_parser else [Text(text)]
        if self._tool_parser and finish:
            parts += self._tool_parser.finish(is_cut=finish.is_cut)
        joined = JoinedParts()
        for part in parts:
            joined.add(part)
        return joined.parts()

    def describe_end(self, finish: Finish) -> Finish:
        """Add to a reply's `Finish` what became of its calls."""
        parser = self._tool_parser
        if parser is None or not parser.num_calls:
            return finish
        awaits_results = finish.reason == "stop" and not parser.is_in_call
        return finish._replace(awaits_results=awaits_results, has_cut_call=parser.is_in_call)
