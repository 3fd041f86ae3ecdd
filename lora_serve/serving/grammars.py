"""A request's grammar, built and checked without holding up the event loop."""

from collections.abc import Callable
from functools import partial

from lora_serve.api.http.body import off_loop_if_body_is_large
from lora_serve.sandbox.grammars import check_grammar_async
from lora_serve.text.grammar import json_grammar
from lora_serve.text.tokenizer import Json


async def schema_grammar(schema: Json | None) -> str | None:
    if schema is None:
        return None
    return await checked_grammar(partial(json_grammar, schema), "response_format")


async def checked_grammar(build: Callable[[], str], param: str) -> str:
    grammar = await off_loop_if_body_is_large(build)
    await check_grammar_async(grammar, param)
    return grammar
