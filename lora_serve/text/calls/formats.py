"""The formats in which the families of models call tools, and which one a template has."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from lora_serve.text.calls.gemma_syntax import GemmaSyntax
from lora_serve.text.calls.json_syntax import JsonSyntax, MistralSyntax
from lora_serve.text.calls.syntax import Syntax
from lora_serve.text.calls.xml_syntax import XmlSyntax
from lora_serve.text.tokenizer import Json


@dataclass(frozen=True, slots=True, kw_only=True)
class CallFormat:
    """The tags that a model puts around each call, or with `is_list` around a JSON list of all.

    Without an `opener`, calls stand at the start of the reply.
    """

    syntax: Syntax = JsonSyntax()  # noqa: RUF009 (it is frozen)
    opener: str = ""
    closer: str = ""
    padding: str = ""
    """Between a tag and its call."""
    separator: str = "\n"
    is_list: bool = False
    other_openers: tuple[str, ...] = ()
    """What a model also writes if no grammar holds it. An empty one is the start of the reply."""
    other_closers: tuple[str, ...] = ()

    @property
    def tags(self) -> tuple[str, ...]:
        """The tags that a parser must see, also where they are special tokens."""
        return (self.opener, self.closer, *self.syntax.tags)

    def write(self, calls: Sequence[tuple[str, Json]]) -> str:
        """Return the text of some calls, each given as its name and its arguments."""
        texts = [self.syntax.write(name, arguments) for name, arguments in calls]
        if self.is_list:
            return f"{self.opener}[{', '.join(texts)}]{self.closer}"
        return self.separator.join(
            f"{self.opener}{self.padding}{text}{self.padding}{self.closer}" for text in texts
        )


HERMES = CallFormat(opener="<tool_call>", closer="</tool_call>", padding="\n")
QWEN_XML = replace(HERMES, syntax=XmlSyntax())
LLAMA_3 = CallFormat(syntax=JsonSyntax("parameters"), other_openers=("<|python_tag|>",))
MISTRAL_LIST = CallFormat(opener="[TOOL_CALLS]", is_list=True)
MISTRAL = CallFormat(syntax=MistralSyntax(), opener="[TOOL_CALLS]", separator="")
GEMMA_4 = CallFormat(
    syntax=GemmaSyntax(), opener="<|tool_call>", closer="<tool_call|>", separator=""
)
GRANITE_3 = CallFormat(opener="<|tool_call|>", is_list=True, other_openers=("<tool_call>", ""))
PHI_4 = CallFormat(
    opener="<|tool_call|>", closer="<|/tool_call|>", is_list=True, other_openers=("functools", "")
)
FUNCTOOLS = CallFormat(opener="functools", is_list=True, other_openers=("",))
"""What vLLM's template for Phi-4-mini asks for."""
PLAIN = CallFormat(other_openers=("<tool_call>", "```json"), other_closers=("</tool_call>", "```"))
"""What a model is asked for if it has no format of its own."""

TOOL_CALL_PARSERS = {
    "gemma4": [GEMMA_4],
    "granite": [GRANITE_3],
    "granite4": [HERMES],
    "hermes": [HERMES],
    "llama3_json": [LLAMA_3],
    "mistral": [MISTRAL_LIST, MISTRAL],
    "phi4_mini_json": [FUNCTOOLS, PHI_4],
    "qwen3_coder": [QWEN_XML],
    "qwen3_xml": [QWEN_XML],
}
"""By vLLM's names. Where one has two formats, the template decides, or else it is the first."""

_SIGNS = [
    (r"<function=\w+>\s*<parameter=", QWEN_XML),
    (r"<\|tool_call>call:", GEMMA_4),
    (r"\[TOOL_CALLS\]\w+\[(ARGS|CALL_ID)\]", MISTRAL),
    (r"\[TOOL_CALLS\] ?\[", MISTRAL_LIST),
    (r"functools\[", FUNCTOOLS),
    (r"<\|/tool\|>", PHI_4),
    (r"<\|tool_call\|>", GRANITE_3),
    (r"<tool_call>\s*(\{|</tool_call>)", HERMES),
    (r'\{"name": "\w+", "parameters": \{"Zq7', LLAMA_3),
    (r'\{"name": "\w+", "arguments": \{"Zq7', PLAIN),
]


@lru_cache(maxsize=64)
def find_format(sample: str) -> CallFormat | None:
    """Return the format that a template writes a call in, or tells its model to use.

    `sample` is what it has made of a trial conversation: `TemplateTraits.sample`.
    """
    return next((found for sign, found in _SIGNS if re.search(sign, sample)), None)
