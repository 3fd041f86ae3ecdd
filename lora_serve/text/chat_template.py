"""Conversations, and how they are fitted to what a chat template can take."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

from lora_serve.sandbox.content_parts import join_parts
from lora_serve.sandbox.template_traits import TemplateTraits
from lora_serve.text import messages as rewrite
from lora_serve.text.calls.formats import CallFormat
from lora_serve.text.tokenizer import ChatOptions, Json

ONLY_TEXT = "only text is served: no images, audio, video or files"
"""Why any other part of a message is refused."""

_ASSISTANT_FIELDS = frozenset(["tool_calls", "reasoning_content"])


@dataclass(frozen=True, slots=True)
class Conversation:
    """Messages and tools in the shapes of OpenAI's chat, whatever protocol they came in.

    A protocol knows nothing of templates: `forms_of` does the rest.
    """

    messages: Sequence[Json]
    """Each has a `role`, and as `content` a text, which may be empty, or a list of text parts.

    An assistant's may have its thinking as `reasoning_content`, and `tool_calls`, each as in
    `{"id": ..., "type": "function", "function": {"name": ..., "arguments": ...}}`. Any id will do,
    and the arguments are an object or any text. A result has the role "tool" and a `tool_call_id`.
    """
    tools: Sequence[Json] = ()
    """Each as in `{"type": "function", "function": {"name": ..., "parameters": ...}}`."""
    options: ChatOptions = ChatOptions()  # noqa: RUF009 (it is immutable)
    thinking: bool | None = None
    """Whether the model is to think before it answers. None leaves that to the template."""
    reasoning_effort: str | None = None
    """For the few templates that read it. "none" turns thinking off, and any other turns it on."""

    @property
    def is_plain(self) -> bool:
        """Whether it holds nothing that templates differ on, so that their traits do not matter."""
        if self.tools or self.has_later_system:
            return False
        return not any(
            message["role"] in ("developer", "tool") or not _ASSISTANT_FIELDS.isdisjoint(message)
            for message in self.messages
        )

    @property
    def has_later_system(self) -> bool:
        """Whether a message after the first is the system's or the developer's."""
        return any(message["role"] in ("system", "developer") for message in self.messages[1:])

    @property
    def wants_thinking(self) -> bool | None:
        if self.thinking is None and self.reasoning_effort:
            return self.reasoning_effort != "none"
        return self.thinking

    @property
    def begun_reply(self) -> str:
        """The text of the final message, if the reply is to continue that."""
        is_continued = self.options.continue_final_message
        return join_parts(self.messages[-1]["content"]) if is_continued else ""


class Form(NamedTuple):
    """One way to hand a conversation to a template."""

    messages: Sequence[Json]
    tools: Sequence[Json]
    options: ChatOptions
    tools_mark: str
    """A text that is in the prompt if the tools are."""


def forms_of(
    conversation: Conversation, traits: TemplateTraits, call_format: CallFormat, keeps_parts: bool
) -> Iterator[Form]:
    """Yield ever simpler forms of a conversation, for when the template will not take the last.

    The first changes only what the `traits` call for. The last is text, in turns of the user and
    the assistant. With `keeps_parts`, a message's parts are left for the template to join.
    """
    forms = _each_form(conversation, traits, call_format, keeps_parts)
    return (form for form, _ in groupby(forms))  # none twice in a row


def _each_form(
    conversation: Conversation, traits: TemplateTraits, call_format: CallFormat, keeps_parts: bool
) -> Iterator[Form]:
    messages = conversation.messages
    if not keeps_parts:
        messages = list(map(rewrite.with_plain_text, messages))
    conversation = replace(conversation, messages=messages, options=_with_thinking(conversation))
    if not (traits.drops_later_system and conversation.has_later_system):
        yield _fit(conversation, traits, call_format)

    in_turns = rewrite.in_alternation(messages, keeps_system=True)
    yield _fit(replace(conversation, messages=in_turns), traits, call_format)

    as_text = _fit(conversation, TemplateTraits(), call_format)
    for keeps_system in (True, False):
        in_turns = rewrite.in_alternation(as_text.messages, keeps_system=keeps_system)
        yield as_text._replace(messages=in_turns)


def _fit(conversation: Conversation, traits: TemplateTraits, call_format: CallFormat) -> Form:
    """Rewrite the parts of a conversation that the template would drop or refuse."""
    messages = list(_fit_history(conversation.messages, traits, call_format))
    tools = conversation.tools
    options = conversation.options
    if not tools:
        return Form(messages, (), options, "")
    last_name = tools[-1]["function"]["name"]
    if traits.tools_place == "variable":
        return Form(messages, tools, options, last_name)
    if traits.tools_place == "system_message":
        return Form(rewrite.with_tools_in_system_message(messages, tools), (), options, last_name)
    messages = rewrite.with_tools_as_text(messages, tools, call_format)
    return Form(messages, (), options, rewrite.TOOLS_HEADING)


def _fit_history(
    given: Sequence[Json], traits: TemplateTraits, call_format: CallFormat
) -> Iterable[Json]:
    messages: Iterable[Json] = given
    if traits.arguments_form is None:
        messages = map(partial(rewrite.calls_as_text, call_format), messages)
    else:
        if not traits.takes_parallel_calls:
            messages = rewrite.one_call_to_a_turn(given)
        if traits.arguments_form == "object":
            messages = map(rewrite.with_arguments_as_objects, messages)
        else:
            messages = map(rewrite.with_arguments_as_text, messages)
        if traits.puts_text_after_results:
            messages = map(rewrite.text_beside_calls_as_reasoning, messages)
    if not traits.takes_any_call_id:
        messages = map(rewrite.with_short_call_ids, messages)
    if not traits.takes_results:
        messages = map(rewrite.result_as_text, messages)
    if not traits.knows_developer:
        messages = map(rewrite.developer_as_system, messages)
    return map(partial(rewrite.with_reasoning_as, traits.reasoning_key), messages)


def _with_thinking(conversation: Conversation) -> ChatOptions:
    """Set the variables by which templates switch thinking, unless the client has set them."""
    thinking = conversation.wants_thinking
    variables: dict[str, object] = {}
    if effort := conversation.reasoning_effort:
        variables["reasoning_effort"] = effort
    if thinking is not None:
        variables |= {"enable_thinking": thinking, "thinking": thinking}
    options = conversation.options
    return options._replace(variables={**variables, **(options.variables or {})})
