"""Every format of calls, and a parser's result for a whole text."""

import json

from lora_serve.text.calls import formats
from lora_serve.text.calls.parser import ToolParser
from lora_serve.text.parts import calls_of, text_of
from lora_serve.text.tool_calls import ToolChoice

FORMATS = {
    name: value for name, value in vars(formats).items() if isinstance(value, formats.CallFormat)
}


def parse(call_format, text, functions, size=1000, *, is_cut=False, has_grammar=False, **choice):
    """Return the content, and each call's name and arguments. Those of a cut call stay text."""
    defaults = {"is_required": False, "allows_parallel_calls": True}
    choice = ToolChoice(functions, **defaults | choice)
    parser = ToolParser(call_format, choice, has_grammar=has_grammar)
    parts = [p for start in range(0, len(text), size) for p in parser.add(text[start:][:size])]
    parts += parser.finish(is_cut=is_cut)
    calls = []
    for call in calls_of(parts):
        if call.name:
            calls.append([call.name, ""])
        calls[call.position][1] += call.arguments
    whole = calls[:-1] if parser.is_in_call else calls
    for call in whole:
        call[1] = json.loads(call[1])
    return text_of(parts), list(map(tuple, calls))
