"""Compiling and rendering chat templates in a sandbox, with transformers' own code."""

import dataclasses
import io
import pickle
from collections.abc import Hashable, Mapping, Sequence
from functools import cache
from typing import Any

from lora_serve.errors import AdapterError, RequestError
from lora_serve.sandbox.content_parts import fit_contents
from lora_serve.sandbox.process import ForkServer, LimitError
from lora_serve.sandbox.sandbox import Job, SandboxSettings, pack, tiers
from lora_serve.sandbox.template_traits import TemplateTraits, find_traits

MAX_TEMPLATE_LENGTH = 256 << 10
"""In characters. Each chat that waits holds a copy."""
MAX_TEMPLATE_SECONDS = 3
MAX_TEMPLATE_MEMORY_BYTES = 512 << 20
MAX_RENDERED_LENGTH = 20 << 20
"""In characters. A little more than a request's body can hold."""
_FIRST_TRY_SECONDS = 0.5
"""Enough to compile a long template. An ordinary chat renders a thousand times as fast."""
_MAX_REASON_LENGTH = 1000

_sandbox = tiers(
    ForkServer("transformers.tokenization_utils_base", __name__),
    SandboxSettings(
        cpu_seconds=_FIRST_TRY_SECONDS, memory_bytes=MAX_TEMPLATE_MEMORY_BYTES, interrupts=False
    ),
    SandboxSettings(
        cpu_seconds=MAX_TEMPLATE_SECONDS, memory_bytes=MAX_TEMPLATE_MEMORY_BYTES, num_processes=3
    ),
)


class RefusalError(RequestError):
    """The template has raised an error for these messages. It may take them in another form."""


def check_template(template: str) -> None:
    """Raise an `AdapterError` with the reason unless the template compiles. Blocks.

    Compiling is not safe in itself, since Jinja works out constants such as `9**999999999`. If the
    sandbox fails, the error is an `UnavailableError` or an `OverloadedError`, which say nothing of
    the template.
    """
    _require_short_text(template)
    job: Job[None] = Job(
        pack(_compile, template),
        owner=hash(template),
        subject="compiling its chat template",
        param="model",
    )
    try:
        _sandbox.submit(job).result()
    except LimitError as error:
        raise AdapterError(f"{error}; simplify the template") from None


def check_trusted_template(template: str) -> None:
    """Do as `check_template` does, but in this process."""
    _require_short_text(template)
    _compile(template)


def render_template(
    template: str, messages: Sequence[Any], arguments: Mapping[str, Any], *, owner: Hashable
) -> Job[str]:
    """Start `apply_chat_template(messages, **arguments)`, in a turn of the model `owner`."""
    _require_short_text(template)
    buffer = io.BytesIO()
    pickler = _PlainPickler(buffer, pickle.HIGHEST_PROTOCOL)
    try:
        pickler.dump((_render, (template, messages, arguments)))
    except (RecursionError, pickle.PicklingError):
        raise RequestError(
            "the messages must be plain data, and not nested deeply", "messages"
        ) from None
    return _submit(buffer.getvalue(), owner)


def try_template(
    template: str, named_tokens: Mapping[str, str], *, owner: Hashable
) -> Job[TemplateTraits]:
    """Start to find out what a template can do, in a turn of the model `owner`."""
    _require_short_text(template)
    return _submit(pack(_find_traits, template, named_tokens), owner)


def warm_up() -> None:
    """Start the sandbox in the background, so that the first chat does not wait for its imports."""
    _submit(pack(_compile, ""), owner=None)


def _submit(payload: bytes, owner: Hashable) -> Job[Any]:
    return _sandbox.submit(Job(payload, owner=owner, subject="the chat template", param="messages"))


def _require_short_text(template: object) -> None:
    if not isinstance(template, str):
        raise AdapterError("its chat template is not text")
    if len(template) > MAX_TEMPLATE_LENGTH:
        raise AdapterError(
            f"its chat template is over the limit of {MAX_TEMPLATE_LENGTH} characters"
        )


class _PlainPickler(pickle.Pickler):
    """Pickles a caller's objects as the plain data that a template sees.

    A sandbox process could not import their types.
    """

    def reducer_override(self, value: Any) -> Any:
        if value is _render or value is _identity:
            return NotImplemented
        return _identity, (_as_plain(value),)


def _identity(value: Any) -> Any:
    return value


def _as_plain(value: Any) -> Any:
    """Convert an object, but not what it holds, to a built-in type."""
    if isinstance(value, str):
        return str.__str__(value)  # an enum's value, not its name
    if isinstance(value, Mapping):
        return dict(value)
    for kind in (int, float, list, tuple):
        if isinstance(value, kind):
            return kind(value)  # type: ignore[arg-type]
    if not isinstance(value, type):
        if dataclasses.is_dataclass(value):
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if hasattr(value, "model_dump"):  # pydantic, as in the replies of OpenAI's client
            return value.model_dump()
        if getattr(value, "shape", None) == ():  # a numpy scalar
            return value.item()
    return f"<{type(value).__name__}>"


# The rest runs in a sandbox process.


def _compile(template: str) -> None:
    """Compile the template, by rendering no conversations with it."""
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        render_jinja_template([], chat_template=template)
    except TemplateSyntaxError as error:
        raise AdapterError(
            f"its chat template is broken at line {error.lineno}: {_reason(error)}"
        ) from None
    except MemoryError:
        raise
    except Exception as error:
        raise AdapterError(f"its chat template cannot be compiled: {_reason(error)}") from None


def _render(template: str, messages: Sequence[Any], arguments: Mapping[str, Any]) -> str:
    """Render the conversation, and blame any failure on the messages."""
    messages = fit_contents(template, messages, _render_trial)
    try:
        text = _renderer().apply_chat_template(
            messages, chat_template=template, tokenize=False, **arguments
        )
    except MemoryError:
        raise
    except Exception as error:  # a template is a program, and can fail in any way
        raise RefusalError(
            f"the chat template refused the messages: {_reason(error)}", "messages"
        ) from None
    if not isinstance(text, str):
        raise RequestError("each message must be an object with a role and content", "messages")
    if len(text) > MAX_RENDERED_LENGTH:
        raise RequestError(
            f"the chat template gives more than {MAX_RENDERED_LENGTH} characters", "messages"
        )
    return text


def _find_traits(template: str, named_tokens: Mapping[str, str]) -> TemplateTraits:
    def render(messages: Sequence[Any], tools: Sequence[Any] | None) -> str:
        arguments = {**named_tokens, "tools": tools, "add_generation_prompt": True}
        try:
            return _render(template, messages, arguments)
        except RequestError:
            return ""

    return find_traits(render)


def _render_trial(template: str, messages: Sequence[Any]) -> str:
    return _renderer().apply_chat_template(
        messages, chat_template=template, tokenize=False, bos_token="", eos_token=""
    )


@cache
def _renderer() -> Any:
    """Make a tokenizer with no vocabulary. The special tokens come with each call's arguments."""
    from transformers.tokenization_utils_base import PreTrainedTokenizerBase

    return PreTrainedTokenizerBase()


def _reason(error: Exception) -> str:
    return str(error)[:_MAX_REASON_LENGTH]
