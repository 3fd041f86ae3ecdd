"""From what a caller hands to `LLM` to a prompt's tokens, and the format of its reply."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from lora_serve.errors import RequestError
from lora_serve.sandbox.template_traits import TemplateTraits
from lora_serve.text.calls.formats import PLAIN, find_format
from lora_serve.text.messages import TOOLS_HEADING, offer_of
from lora_serve.text.reasoning import own_think_tags, thinking_after
from lora_serve.text.reply_format import ReplyFormat
from lora_serve.text.tokenizer import ChatOptions, Json, Tokenizer
from lora_serve.text.tool_calls import Function, choose_tools


class EncodedPrompt(NamedTuple):
    token_ids: Sequence[int]
    reply_format: ReplyFormat


def encode_prompt(tokenizer: Tokenizer, prompt: str | Sequence[int]) -> EncodedPrompt:
    token_ids = tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
    return EncodedPrompt(token_ids, ReplyFormat(vocabulary=tokenizer.vocabulary))


def encode_chat(
    tokenizer: Tokenizer,
    messages: Sequence[Any],
    tools: Sequence[Json],
    options: ChatOptions,
    owner: Hashable,
) -> EncodedPrompt:
    """Render and tokenise a conversation. Unlike the server, this rewrites no message."""
    definitions = [tool.get("function", tool) for tool in tools]
    traits = tokenizer.traits(tools=True, owner=owner) if tools else TemplateTraits()
    call_format = find_format(traits.sample) or PLAIN
    if not tools or traits.tools_place == "variable":
        text = tokenizer.render_chat(messages, tools, options, owner=owner).result()
    else:
        offer = offer_of([{"function": each} for each in definitions], call_format)
        with_offer = [{"role": "system", "content": offer}, *messages]
        text = tokenizer.render_chat(with_offer, None, options, owner=owner).result()
        _require_room_for_offer(text, traits, messages)

    functions = [Function(each["name"], each.get("parameters")) for each in definitions]
    tags = own_think_tags(tokenizer.vocabulary)
    begun_reply = _field(messages[-1], "content") if options.continue_final_message else ""
    reply_format = ReplyFormat(
        vocabulary=tokenizer.vocabulary,
        tool_choice=choose_tools(functions, "auto"),
        call_format=call_format,
        think_tags=tags,
        thinking=thinking_after(text, tags, begun_reply),
        opens_message=not options.continue_final_message,
    )
    return EncodedPrompt(tokenizer.encode(text, add_special_tokens=False), reply_format)


def _require_room_for_offer(text: str, traits: TemplateTraits, messages: Sequence[Any]) -> None:
    """Refuse a prompt that has lost the message with the tools, or for its sake the caller's."""
    has_system = any(_field(message, "role") == "system" for message in messages)
    if TOOLS_HEADING not in text or (has_system and traits.drops_later_system):
        raise RequestError(
            "this model's chat template takes neither tools nor a further system message; "
            "pass a chat_template that does, or describe the tools in a message",
            "tools",
        )


def _field(message: object, name: str) -> str:
    """Return a field of a message if it is text. Only the template judges a message's shape."""
    value = message.get(name) if isinstance(message, Mapping) else None
    return value if isinstance(value, str) else ""
