"""Gives a chat template each message's content in a form that it prints: as text, or as parts.

Some vision models' templates read only `[{"type": "text", "text": ...}]`, and drop a plain text in
silence. Some do that for just one role. So a template is tried on each role, in each form.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from functools import lru_cache
from typing import Any

Content = str | Sequence[Mapping[str, Any]]
Render = Callable[[str, Sequence[Any]], str]
"""Renders messages with a template."""

_TEXT_FIELD = re.compile(r"""['"]text['"]|\.text\b""")
_MARKS = ("Zq7First", "Zq7Second")
_DUMPED_PART = re.compile(r"""['"]text['"]: ?['"]Zq7""")
# For each role that is tried, the roles of the shortest conversation that has it.
_TRIALS = {"user": ("user",), "system": ("system", "user"), "assistant": ("user", "assistant")}
_NUM_CACHED_TRIALS = 64


class _Form(Enum):
    PARTS = auto()
    TEXT = auto()
    ONE_PART = auto()


def may_read_parts(template: str) -> bool:
    """Tell from the source alone whether a template may look for the text of a part."""
    return _TEXT_FIELD.search(template) is not None


def join_parts(content: Content) -> str:
    """Return a message's content as one text."""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


# The rest runs in a sandbox process.


def fit_contents(template: str, messages: Sequence[Any], render: Render) -> Sequence[Any]:
    """Change the form of each content that the template would not print, to one that it does."""
    if not may_read_parts(template):
        return messages
    return [_fit_content(template, message, render) for message in messages]


def _fit_content(template: str, message: Any, render: Render) -> Any:
    content = message.get("content") if isinstance(message, dict) else None
    if isinstance(content, str):
        forms = [_Form.TEXT, _Form.ONE_PART]
    elif isinstance(content, list) and all(map(_is_text_part, content)):
        forms = [_Form.PARTS, _Form.TEXT, _Form.ONE_PART]
        if message.get("role") == "tool":  # its branch is not tried, and often takes only text
            forms = [_Form.TEXT, _Form.PARTS, _Form.ONE_PART]
    else:
        return message
    for form in forms:
        if _prints(template, _tried_role(message.get("role")), form, render):
            return {**message, "content": _in_form(content, form)}
    return message


def _tried_role(role: object) -> str:
    """Return the role whose trial stands for this one's."""
    if role in ("system", "developer"):
        return "system"
    return "assistant" if role == "assistant" else "user"


@lru_cache(maxsize=_NUM_CACHED_TRIALS)
def _prints(template: str, role: str, form: _Form, render: Render) -> bool:
    """Tell whether the template prints all the text of such a message, and not its parts' repr."""
    tried = {"role": role, "content": _in_form([_text_part(mark) for mark in _MARKS], form)}
    messages = [
        tried if other == role else _fit_content(template, {"role": other, "content": "Hi"}, render)
        for other in _TRIALS[role]
    ]
    try:
        text = render(template, messages)
    except MemoryError:
        raise
    except Exception:  # a template is a program, and can fail in any way
        return False
    return all(mark in text for mark in _MARKS) and not _DUMPED_PART.search(text)


def _in_form(content: Content, form: _Form) -> Content:
    if form is _Form.PARTS:
        return content
    return join_parts(content) if form is _Form.TEXT else [_text_part(join_parts(content))]


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
