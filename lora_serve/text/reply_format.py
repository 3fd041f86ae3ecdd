"""The shape that a reply is to have, from which its grammar and its parsers follow."""

from dataclasses import dataclass

from lora_serve.engine.request import Request
from lora_serve.text.calls.formats import PLAIN, CallFormat
from lora_serve.text.calls.grammar import calls_or_answer
from lora_serve.text.calls.parser import ToolParser
from lora_serve.text.grammar import Rules, json_grammar, tag_token
from lora_serve.text.output_processor import OutputProcessor, TextOptions
from lora_serve.text.reasoning import THINK, Thinking, ThinkSplitter, ThinkTags
from lora_serve.text.reply_parser import ReplyParser
from lora_serve.text.tokenizer import Json
from lora_serve.text.tool_calls import ToolChoice
from lora_serve.text.vocabulary import Vocabulary

_AFTER_THINKING = r"/[ \n]{1,2}/?"


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplyFormat:
    """A reply is perhaps a think block, and then an answer, calls, or both."""

    vocabulary: Vocabulary
    schema: Json | None = None
    """The JSON schema that an answer must fit."""
    tool_choice: ToolChoice | None = None
    call_format: CallFormat = PLAIN
    think_tags: ThinkTags = THINK
    thinking: Thinking = Thinking.OVER
    returns_reasoning: bool = False
    """Whether the think block is returned apart, and not as the start of the text."""
    opens_message: bool = False
    """Whether the reply is a message of its own, and does not continue the prompt's text."""

    @property
    def has_grammar(self) -> bool:
        tools = self.tool_choice
        forces_calls = tools and (tools.is_required or any(f.strict for f in tools.functions))
        return self.schema is not None or bool(forces_calls)

    @property
    def allows_thinking(self) -> bool:
        """Whether a think block has a place: apart from the text, or in a text that is free."""
        is_required = self.tool_choice and self.tool_choice.is_required
        return self.returns_reasoning or (self.schema is None and not is_required)

    @property
    def grammar_param(self) -> str:
        """The request's field to blame for a grammar that cannot be enforced."""
        return "tools" if self.tool_choice else "response_format"

    def grammar(self) -> str:
        """Return the Lark grammar. The work grows with the size of the schemas."""
        may_think = self.thinking is not Thinking.OVER and self.allows_thinking
        if not self.tool_choice and not may_think:
            return json_grammar(self.schema or {})
        rules = Rules(self.vocabulary, self.grammar_param)
        if self.tool_choice:
            answer = calls_or_answer(rules, self.call_format, self.tool_choice, self.schema)
        else:
            answer = rules.json(self.schema or {})
        if not may_think:
            return rules.grammar(answer)
        thought = f"{rules.until(self.think_tags.closer)} {_AFTER_THINKING}"
        if self.thinking is Thinking.POSSIBLE:
            thought = f"({rules.tag(self.think_tags.opener)} {thought})?"
        return rules.grammar(f"{thought} ({answer})")

    def output_processor(self, request: Request, options: TextOptions) -> OutputProcessor:
        shown_ids = self._tag_ids()
        return OutputProcessor(
            self.vocabulary, request, options, shown_ids, opens_message=self.opens_message
        )

    def parser(self) -> ReplyParser:
        if not self._is_parsed():
            return ReplyParser()
        is_open = self.thinking is Thinking.OPEN
        splitter = ThinkSplitter(
            self.think_tags, is_open=is_open, strips_tags=self.returns_reasoning
        )
        tool_parser = None
        if self.tool_choice:
            has_grammar = self.has_grammar
            tool_parser = ToolParser(self.call_format, self.tool_choice, has_grammar=has_grammar)
        return ReplyParser(splitter, tool_parser, returns_reasoning=self.returns_reasoning)

    def _is_parsed(self) -> bool:
        return self.returns_reasoning or self.tool_choice is not None

    def _tag_ids(self) -> frozenset[int]:
        """Return the tokens that the parsers look for, which may be special, and so be skipped."""
        tags = [self.think_tags.opener, self.think_tags.closer] if self._is_parsed() else []
        if self.tool_choice:
            tags += self.call_format.tags
        ids = (tag_token(self.vocabulary, tag)[0] for tag in tags)
        return frozenset(token_id for token_id in ids if token_id is not None)
