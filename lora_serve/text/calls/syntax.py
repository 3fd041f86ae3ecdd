"""What every syntax of a call provides, and what it reports to."""

import re
from typing import Protocol

from lora_serve.text.calls.scanner import Reading, Scanner
from lora_serve.text.grammar import Rules
from lora_serve.text.tokenizer import Json
from lora_serve.text.tool_calls import Function

NAME = re.compile(r"[\w.:/-]*")
"""The characters of a function's name."""


class CallSink(Protocol):
    """Takes the calls that a `Syntax` reads, with their arguments as JSON."""

    def begin_call(self, name: str) -> Function | None:
        """Begin a call of this function, or return None if there is no such function."""

    def add_arguments(self, text: str) -> None: ...

    def end_call(self) -> None: ...


class Syntax(Protocol):
    """How one call's name and arguments are spelt, between its format's tags."""

    @property
    def tags(self) -> tuple[str, ...]:
        """The tags inside a call that may be tokens of their own."""

    def write(self, name: str, arguments: Json) -> str: ...

    def read(self, scanner: Scanner, sink: CallSink) -> Reading[bool]:
        """Read one call, and tell whether it was one."""

    def rule(self, rules: Rules, function: Function) -> str:
        """Return the Lark expression of a call whose arguments fit the function's schema."""
