"""Learns what a chat template can do, by rendering short conversations with it.

A template declares nothing, and mostly drops in silence a role or a field that it does not know.
So each trial holds marks, and the text shows which of them came through.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

Render = Callable[[Sequence[Any], Sequence[Any] | None], str]
"""Renders messages and tools. It gives an empty text if the template refuses them."""

_MAX_SAMPLE_LENGTH = 32 << 10
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_USER = {"role": "user", "content": "Hi"}
_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "Zq7Tool",
            "description": "A tool.",
            "parameters": {
                "type": "object",
                "properties": {"Zq7Key": {"type": "string", "description": "A key."}},
                "required": ["Zq7Key"],
            },
        },
    }
]


@dataclass(frozen=True, slots=True, kw_only=True)
class TemplateTraits:
    """What a template prints. The defaults are those of one that knows nothing but text."""

    knows_developer: bool = False
    """Whether it has a branch for that role, and does not just print the name of any."""
    drops_later_system: bool = False
    """Whether it prints a system message only if that is the first message."""
    reasoning_key: str = _REASONING_KEYS[0]
    tools_place: Literal["variable", "system_message"] | None = None
    """Where it looks for tools. Phi-4-mini's takes JSON, as the system message's `tools`."""
    arguments_form: Literal["object", "text"] | None = None
    """How it takes the arguments of an earlier call. None if it writes no calls."""
    takes_any_call_id: bool = True
    takes_parallel_calls: bool = True
    puts_text_after_results: bool = False
    """Whether the text beside a call ends the turn after the call's result, as in Gemma 4's."""
    takes_results: bool = False
    sample: str = ""
    """Its text for a tool and a call of it, in which the format of calls shows."""

    def without_tools(self) -> Self:
        """Return the traits under which tools, calls and results are all given to it as text."""
        return replace(self, tools_place=None, arguments_form=None, takes_results=False)


# The rest runs in a sandbox process.


def find_traits(render: Render) -> TemplateTraits:
    tools_place, offer = _find_tools_place(render)
    form = next((form for form in ("object", "text") if _writes_call(render, form)), None)

    def with_calls(ids: Sequence[str] = ("Zq7CallId",), **fields: str) -> str:
        return render(_round_trip(form, ids, fields), _TOOLS)

    one_call = with_calls()
    with_text = with_calls(content="Zq7Text")
    knows_tools = tools_place == "variable" or form is not None
    reasoning_keys = (key for key in _REASONING_KEYS if "Zq7Idea" in with_calls(**{key: "Zq7Idea"}))
    return TemplateTraits(
        knows_developer=_knows_developer(render),
        drops_later_system=_drops_later_system(render),
        reasoning_key=next(reasoning_keys, _REASONING_KEYS[0]),
        tools_place=tools_place,
        arguments_form=form,  # type: ignore[arg-type]
        takes_any_call_id=not one_call or bool(with_calls(["call_of-any-length"])),
        takes_parallel_calls="Zq7Value1" in with_calls(["Zq7CallId", "Zq7NextId"]),
        puts_text_after_results=0 <= with_text.find("Zq7Result") < with_text.find("Zq7Text"),
        takes_results=knows_tools and "Zq7Result" in one_call,
        sample=offer[-_MAX_SAMPLE_LENGTH:] + one_call[-_MAX_SAMPLE_LENGTH:],
    )


def _find_tools_place(render: Render) -> tuple[Literal["variable", "system_message"] | None, str]:
    """Return where the template takes tools, and its text when it has them there."""
    text = render([_USER], _TOOLS)
    if "Zq7Tool" in text:
        return "variable", text
    text = render([{"role": "system", "content": "Hi", "tools": json.dumps(_TOOLS)}, _USER], None)
    return ("system_message", text) if "Zq7Tool" in text else (None, "")


def _writes_call(render: Render, form: str) -> bool:
    """Tell whether the template prints arguments in this form, and not as Python's `repr`."""
    text = render(_round_trip(form, ["Zq7CallId"], {}), _TOOLS)
    return "Zq7Value" in text and "{'Zq7Key': 'Zq7Value" not in text


def _round_trip(form: str | None, ids: Sequence[str], fields: dict[str, str]) -> list[Any]:
    """Return a question, a reply with a call for each id and these fields, and the results."""
    calls = []
    for number, call_id in enumerate(ids):
        arguments = {"Zq7Key": f"Zq7Value{number}"}
        given = json.dumps(arguments) if form == "text" else arguments
        function = {"name": "Zq7Tool", "arguments": given}
        calls.append({"id": call_id, "type": "function", "function": function})
    reply = {"role": "assistant", "content": "", "tool_calls": calls, **fields}
    results = [{"role": "tool", "tool_call_id": call_id, "content": "Zq7Result"} for call_id in ids]
    return [_USER, reply, *results]


def _drops_later_system(render: Render) -> bool:
    systems = [{"role": "system", "content": mark} for mark in ("Zq7First", "Zq7Later")]
    text = render([*systems, _USER], _TOOLS)
    return "Zq7First" in text and "Zq7Later" not in text


def _knows_developer(render: Render) -> bool:
    def with_role(role: str) -> str:
        return render([{"role": role, "content": "Zq7Text"}, _USER], _TOOLS)

    text = with_role("developer")
    as_any_role = with_role("zq7role").lower().replace("zq7role", "developer")
    return "Zq7Text" in text and text.lower() != as_any_role
