"""From a conversation to one model's prompt, and the format that its reply will have."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from lora_serve.errors import RequestError
from lora_serve.sandbox.content_parts import may_read_parts
from lora_serve.sandbox.template_traits import TemplateTraits
from lora_serve.sandbox.templates import RefusalError
from lora_serve.serving.offload import off_loop_if
from lora_serve.text.calls.formats import PLAIN, TOOL_CALL_PARSERS, CallFormat, find_format
from lora_serve.text.chat_template import Conversation, forms_of
from lora_serve.text.reasoning import REASONING_PARSERS, Thinking, own_think_tags, thinking_after
from lora_serve.text.reply_format import ReplyFormat
from lora_serve.text.tokenizer import Json, Tokenizer
from lora_serve.text.tool_calls import ToolChoice


class ParserNames(NamedTuple):
    """The server's `tool_call_parser` and `reasoning_parser`."""

    tool_calls: str | None = None
    reasoning: str | None = None


class RenderedChat(NamedTuple):
    prompt: str
    reply_format: ReplyFormat


@dataclass(frozen=True, slots=True)
class ChatRenderer:
    """Renders conversations with a model's template, in the sandbox's turns of `owner`."""

    tokenizer: Tokenizer
    owner: Hashable
    parsers: ParserNames

    async def render(
        self,
        conversation: Conversation,
        tool_choice: ToolChoice | None = None,
        schema: Json | None = None,
        *,
        is_large: bool,
    ) -> RenderedChat:
        """Return the prompt for a reply that is to have these calls, or to fit this schema."""
        traits = TemplateTraits()
        if not conversation.is_plain:
            has_tools = bool(conversation.tools)
            traits = await self.tokenizer.traits_async(tools=has_tools, owner=self.owner)
        call_format = self._call_format(traits)
        is_forced = tool_choice is not None and tool_choice.is_required
        if call_format is None and conversation.tools and not is_forced:
            # The template would teach the model a format that nothing here can read.
            traits = traits.without_tools()
        call_format = call_format or PLAIN
        prompt = await self._prompt(conversation, traits, call_format, is_large)

        vocabulary = self.tokenizer.vocabulary
        parser_name = self.parsers.reasoning
        tags = REASONING_PARSERS[parser_name] if parser_name else own_think_tags(vocabulary)
        thinking = thinking_after(prompt, tags, conversation.begun_reply)
        if thinking is Thinking.POSSIBLE and conversation.wants_thinking is False:
            thinking = Thinking.OVER
        reply_format = ReplyFormat(
            vocabulary=vocabulary,
            schema=schema,
            tool_choice=tool_choice,
            call_format=call_format,
            think_tags=tags,
            thinking=thinking,
            returns_reasoning=parser_name is not None,
            opens_message=not conversation.begun_reply,
        )
        if thinking is Thinking.OPEN and not reply_format.allows_thinking:
            return RenderedChat(tags.close(prompt), replace(reply_format, thinking=Thinking.OVER))
        return RenderedChat(prompt, reply_format)

    def _call_format(self, traits: TemplateTraits) -> CallFormat | None:
        """Return the format that the settings name, unless an adapter's template has its own."""
        found = find_format(traits.sample)
        if not self.parsers.tool_calls or (found and self.tokenizer.has_own_template):
            return found
        named = TOOL_CALL_PARSERS[self.parsers.tool_calls]
        return found if found in named else named[0]

    async def _prompt(
        self,
        conversation: Conversation,
        traits: TemplateTraits,
        call_format: CallFormat,
        is_large: bool,
    ) -> str:
        """Render the first form of the conversation that the template takes, tools and all."""
        template = self.tokenizer.chat_template(tools=bool(conversation.tools)) or ""
        # A vision model's template joins a message's parts in its own way, as under its processor.
        keeps_parts = self.tokenizer.has_processor and may_read_parts(template)
        forms = forms_of(conversation, traits, call_format, keeps_parts)
        first_refusal = None
        while form := await off_loop_if(is_large, partial(next, forms, None)):
            job = self.tokenizer.render_chat(
                form.messages, form.tools, form.options, owner=self.owner
            )
            try:
                prompt = await job.wait()
            except RefusalError as refusal:
                first_refusal = first_refusal or refusal
                continue
            if form.tools_mark in prompt:
                return prompt
        raise first_refusal or RequestError(
            "the chat template prints neither the tools nor the first message, "
            "so the model would never see the tools",
            "tools",
        )
