"""The grammar of a reply that calls tools."""

from lora_serve.text.calls.formats import CallFormat
from lora_serve.text.grammar import Rules, literal
from lora_serve.text.tokenizer import Json
from lora_serve.text.tool_calls import ToolChoice

_TEXT_THAT_IS_NO_OBJECT = r"/[^{\s](.|\n)*/"


def calls_or_answer(
    rules: Rules, call_format: CallFormat, choice: ToolChoice, answer_schema: Json | None
) -> str:
    """Return the expression of calls, or unless one is required, of an answer in their place.

    Without `answer_schema` the answer is any text, and calls may follow it.
    """
    after_opener = rules.add(_after_opener(rules, call_format, choice))
    calls = f"{rules.tag(call_format.opener)} {after_opener}"
    if choice.is_required:
        return calls
    if answer_schema is not None:
        return f"{calls} | {rules.json(answer_schema)}"
    if not call_format.opener:
        return f'" "? ({calls} | {_TEXT_THAT_IS_NO_OBJECT})'  # SentencePiece begins with a space
    return f"TEXT | {rules.until(call_format.opener)} {after_opener}"


def _after_opener(rules: Rules, call_format: CallFormat, choice: ToolChoice) -> str:
    """Return the expression of all the calls, less the first opening tag."""
    each = [rules.add(call_format.syntax.rule(rules, function)) for function in choice.functions]
    call = rules.add(" | ".join(each))
    closer = rules.tag(call_format.closer)
    if call_format.is_list:
        others = f'(", " {call})*' if choice.allows_parallel_calls else ""
        return f'" "? "[" {call} {others} "]" {closer}'
    padding = literal(call_format.padding)
    closed_call = f"{padding} {call} {padding} {closer}"
    if not choice.allows_parallel_calls:
        return closed_call
    opener = f"{literal(call_format.separator)} {rules.tag(call_format.opener)}"
    return f"{closed_call} ({opener} {closed_call})*"
