"""How a model is told of tools, and the grammar of its calls."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from lora_serve.errors import RequestError
from lora_serve.text.grammar import json_rule, json_text, within_limit
from lora_serve.text.tokenizer import Json, Tokenizer


@dataclass(frozen=True, slots=True)
class CallFormat:
    """A call is `opener{"name": ..., "<arguments_key>": {...}}closer`."""

    arguments_key: str
    opener: str = ""
    closer: str = ""


HERMES = CallFormat("arguments", "<tool_call>", "</tool_call>")
LLAMA_3 = CallFormat("parameters")
PLAIN = CallFormat("arguments")
"""For a model whose own format is unknown. Only a grammar makes it call this way."""

_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
_ANY_TEXT = r"/(.|\n)*/"


def call_format(tokenizer: Tokenizer) -> CallFormat:
    template = tokenizer.chat_template(tools=True) or ""
    if HERMES.opener in template and "<function=" not in template:
        return HERMES
    if "<|start_header_id|>" in template and "ipython" in template:
        return LLAMA_3
    return PLAIN


def tag_ids(tokenizer: Tokenizer, style: CallFormat) -> frozenset[int]:
    """The tags that are tokens of their own. Some tokenizers mark them special, which would hide them."""
    ids = (tokenizer.token_id(tag) for tag in (style.opener, style.closer) if tag)
    return frozenset(token_id for token_id in ids if token_id is not None)


def spell_out(messages: Sequence[Json], tools: Sequence[Json]) -> list[Json]:
    """The conversation in plain text, for a chat template that would drop its tools and calls."""
    spelt = [_spell_out_message(message) for message in messages]
    if tools:
        listing = "\n".join(json_text(tool["function"], ensure_ascii=False) for tool in tools)
        preamble = (
            f'Functions, each called as {{"name": ..., "arguments": {{...}}}}:\n{listing}\n\n'
        )
        spelt[0] = {**spelt[0], "content": preamble + spelt[0]["content"]}
    return spelt


def _spell_out_message(message: Json) -> Json:
    if message["role"] == "tool":
        return {"role": "user", "content": f"The function returned: {message['content']}"}
    calls = (
        json_text(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())
    )
    return {**message, "content": "\n".join(filter(None, [message["content"], *calls]))}


def calls_grammar(
    tokenizer: Tokenizer,
    style: CallFormat,
    functions: Sequence[Json],
    *,
    parallel: bool,
    optional: bool = False,
    answer_schema: Json | None = None,
) -> str:
    """A reply that calls `functions`. If `optional` it may answer instead, freely or by `answer_schema`."""
    opener, closer = (_tag(tokenizer, tag) for tag in (style.opener, style.closer))
    rules = {
        "start": f"{opener} calls",
        "calls": f'call ("\\n" {opener} call)*' if parallel else "call",
        "call": f'"\\n" function "\\n" {closer}' if closer else "function",
        "function": " | ".join(f"function_{i}" for i in range(len(functions))),
    }
    for i, function in enumerate(functions):
        head = f'{{"name": {json.dumps(function["name"])}, "{style.arguments_key}": '
        rules[f"function_{i}"] = f'{json.dumps(head)} arguments_{i} "}}"'
        rules[f"arguments_{i}"] = json_rule(_arguments_schema(function))
    if optional and answer_schema is not None:
        rules |= {"start": f"{opener} calls | answer", "answer": json_rule(answer_schema)}
    elif optional:
        rules |= _text_or_calls(tokenizer, style)
    return within_limit("\n".join(f"{name}: {rule}" for name, rule in rules.items()), "tools")


def _text_or_calls(tokenizer: Tokenizer, style: CallFormat) -> dict[str, str]:
    if not style.opener:
        return {"start": r"calls | /[^{\s](.|\n)*/"}
    if (opener := tokenizer.token_id(style.opener)) is not None:
        return {"start": f"<[^{opener}]>* (<[{opener}]> calls)?"}
    return {
        "start": "TEXT | lead calls",
        "lead[lazy]": f"TEXT {json.dumps(style.opener)}",
        "TEXT": _ANY_TEXT,
    }


def _tag(tokenizer: Tokenizer, tag: str) -> str:
    """llguidance does not match an added token by its spelling."""
    if not tag:
        return ""
    token_id = tokenizer.token_id(tag)
    return json.dumps(tag) if token_id is None else f"<[{token_id}]>"


def _arguments_schema(function: Json) -> Json:
    schema = {"type": "object", **(function.get("parameters") or _NO_PARAMETERS)}
    if schema["type"] != "object":
        raise RequestError(f"the parameters of {function['name']} must be of type object", "tools")
    return schema
