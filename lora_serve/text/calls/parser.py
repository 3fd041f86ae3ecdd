"""Splitting a reply into content and tool calls as it arrives."""

from lora_serve.text.calls.formats import CallFormat
from lora_serve.text.calls.json_syntax import JsonSyntax
from lora_serve.text.calls.scanner import Reading, Scanner
from lora_serve.text.parts import JoinedParts, Part, Text, ToolCall
from lora_serve.text.tool_calls import Function, ToolChoice, new_call_id

_ANY_JSON = JsonSyntax()


class ToolParser:
    """Finds the calls of the chosen functions. All other text is content, and is unchanged.

    Text that may yet prove to be part of a call is held back. With `has_grammar`, calls are looked
    for only where the grammar has checked them.
    """

    def __init__(
        self, call_format: CallFormat, choice: ToolChoice, *, has_grammar: bool = False
    ) -> None:
        self.num_calls = 0
        self.is_in_call = False
        """Whether the last call's arguments have not ended. If they broke off, they never will."""
        self._format = call_format
        self._choice = choice
        self._functions = {function.name: function for function in choice.functions}
        self._openers = [call_format.opener, *(() if has_grammar else call_format.other_openers)]
        self._closers = [call_format.closer, *call_format.other_closers]
        self._reads_lists = call_format.is_list or not has_grammar

        self._is_reporting = False
        """Whether the call that is being read is one that the client gets."""
        self._has_read_opener = False
        """Whether the held text has the format's own opener, and so is meant as a call."""
        self._is_past_call = False
        """Whether only separators, or the start of another call, have come since a call."""
        self._parts = JoinedParts()
        """What the current `add` will return."""
        self._scanner = Scanner()
        self._reading = self._read_reply()

    def add(self, text: str) -> list[Part]:
        """Return the new content and the new pieces of calls, in order."""
        self._scanner.feed(text)
        next(self._reading)
        return self._take_parts()

    def finish(self, *, is_cut: bool) -> list[Part]:
        """Return the held text as content, unless it belongs to the calls.

        `is_cut` says that a limit or a stop string has ended the reply, and not the model.
        """
        self._scanner.take_rest()
        is_start_of_call = self._choice.is_required or (is_cut and self._has_read_opener)
        if not self._is_past_call and not is_start_of_call:
            self._add_text(self._scanner.release())
        return self._take_parts()

    def begin_call(self, name: str) -> Function | None:
        function = self._functions.get(name)
        if function is None:
            return None
        self._is_past_call = True
        # A call that broke off is the last, so that `Finish.has_cut_call` can name it.
        if not self.is_in_call and (self._choice.allows_parallel_calls or not self.num_calls):
            self._parts.add(ToolCall(self.num_calls, "", name, new_call_id()))
            self._is_reporting = True
            self.num_calls += 1
            self.is_in_call = True
        return function

    def add_arguments(self, text: str) -> None:
        self._scanner.release()
        if self._is_reporting and text:
            self._parts.add(ToolCall(self.num_calls - 1, text))

    def end_call(self) -> None:
        if self._is_reporting:
            self.is_in_call = False
        self._is_reporting = False

    def _read_reply(self) -> Reading[None]:
        tags = [opener for opener in self._openers if opener]
        if "" in self._openers:
            yield from self._read_calls()
        while True:
            opener = yield from self._scanner.pass_until(tags, self._add_text)
            self._has_read_opener = opener == self._format.opener
            yield from self._read_calls()

    def _read_calls(self) -> Reading[None]:
        """Read calls and what stands between them, and pass on whatever follows as content."""
        while True:
            yield from self._read_gap()
            # Models of every format may slip into JSON.
            is_json = (yield from self._scanner.peek()) == "{" or not self._has_read_opener
            syntax = _ANY_JSON if is_json else self._format.syntax
            if not (yield from syntax.read(self._scanner, self)):
                break
            self._scanner.release()
            self._has_read_opener = False
        self._add_text(self._scanner.release())
        self._is_reporting = False
        self._has_read_opener = False
        self._is_past_call = False

    def _read_gap(self) -> Reading[None]:
        """Read the spaces, tags and punctuation before a call or after one."""
        scanner = self._scanner
        while True:
            yield from scanner.take_spaces()
            if opener := (yield from scanner.accept(*self._openers)):
                self._has_read_opener = opener == self._format.opener
            elif self._is_past_call and (yield from scanner.accept(*self._closers, "]", ",", ";")):
                scanner.release()
            elif not (self._reads_lists and (yield from scanner.accept("["))):
                return

    def _add_text(self, text: str) -> None:
        self._parts.add(Text(text))

    def _take_parts(self) -> list[Part]:
        parts = self._parts.parts()
        self._parts = JoinedParts()
        return parts
