"""POST /v1/chat/completions."""

from collections import defaultdict
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import Response
from pydantic import Field

from lora_serve.api.context import Context
from lora_serve.api.http.body import RequestModel, only
from lora_serve.api.http.routes import Routes
from lora_serve.api.openai.conversation import Conversation, FunctionName, Tool
from lora_serve.api.openai.logprobs import chat_logprobs
from lora_serve.api.openai.protocol import Fields, GenerationRequest, reply
from lora_serve.engine.sampling_params import MAX_TOP_LOGPROBS
from lora_serve.errors import RequestError
from lora_serve.serving.choice import Delta
from lora_serve.serving.grammars import checked_grammar, schema_grammar
from lora_serve.text.call_ids import new_call_id
from lora_serve.text.tokenizer import Tokenizer
from lora_serve.text.tool_calls import PLAIN, CallFormat, call_format, calls_grammar, tag_ids
from lora_serve.text.tool_parser import CallPiece, ToolParser


class ChosenFunction(RequestModel):
    name: FunctionName


class ChosenTool(RequestModel):
    type: Literal["function"]
    function: ChosenFunction


class ChatCompletionRequest(GenerationRequest, Conversation):
    max_tokens: int | None = None
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    tool_choice: Literal["none", "auto", "required"] | ChosenTool = "auto"
    parallel_tool_calls: bool = True
    add_special_tokens: bool = False

    modalities: Annotated[Any, only(["text"])] = None
    echo: Annotated[bool, only(False)] = False

    # These steer OpenAI's storage, billing and caches. None changes a reply.
    metadata: Any = None
    prediction: Any = None
    prompt_cache_key: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None
    safety_identifier: Any = None
    service_tier: Any = None
    store: Any = None

    def callable_tools(self) -> list[Tool]:
        if len({tool.function.name for tool in self.tools}) < len(self.tools):
            raise RequestError("tools must have distinct names", "tools")
        if isinstance(self.tool_choice, ChosenTool):
            name = self.tool_choice.function.name
            if chosen := [tool for tool in self.tools if tool.function.name == name]:
                return chosen
            raise RequestError(
                f"tool_choice names {name}, which is not among the tools", "tool_choice"
            )
        if self.tool_choice == "required" and not self.tools:
            raise RequestError("tool_choice is required, but there are no tools", "tool_choice")
        return [] if self.tool_choice == "none" else self.tools


def add_chat(routes: Routes, context: Context) -> None:
    async def create_chat_completion(body: ChatCompletionRequest, request_id: str) -> Response:
        """Reply to a conversation, in text, in JSON or with tool calls."""
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        target = await body.target(context.catalog)
        tokenizer, tools = target.tokenizer, body.callable_tools()
        style = call_format(tokenizer) if tools else PLAIN
        params = body.sampling(
            max_tokens=body.max_tokens
            if body.max_completion_tokens is None
            else body.max_completion_tokens,
            logprobs=body.top_logprobs if body.logprobs else None,
            grammar=await _grammar(body, tokenizer, style, tools),
        )
        text = await body.render(target, body.tools if tools else [])
        prompt = await target.encode(text, "messages", add_special_tokens=body.add_special_tokens)
        options = body.text_options(target, tag_ids(tokenizer, style))
        generation = context.generation(target, request_id)
        await generation.add_prompt(prompt, params, options, body.n, body.cache_salt)
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        describe = _ChoiceFormatter(body, tokenizer, style, tools)
        return await reply(body, generation, f"chatcmpl-{request_id}", kind, describe)

    routes.accept("/v1/chat/completions", ChatCompletionRequest, create_chat_completion)


async def _grammar(
    body: ChatCompletionRequest, tokenizer: Tokenizer, style: CallFormat, tools: list[Tool]
) -> str | None:
    schema, optional = body.answer_schema(), body.tool_choice == "auto"
    if not tools:
        return await schema_grammar(schema)
    if optional and style == PLAIN:
        raise RequestError(
            'tool_choice "auto" needs a chat template in the Hermes/Qwen or Llama 3 format; '
            'for this model use "required" or name a tool',
            "tool_choice",
        )
    if optional and schema is None and not any(tool.function.strict for tool in tools):
        return None
    functions = [dict(tool.function) for tool in tools]
    parallel = body.parallel_tool_calls and not isinstance(body.tool_choice, ChosenTool)
    build = partial(
        calls_grammar,
        tokenizer,
        style,
        functions,
        parallel=parallel,
        optional=optional,
        answer_schema=schema,
    )
    return await checked_grammar(build, "tools")


class _ChoiceFormatter:
    def __init__(
        self,
        body: ChatCompletionRequest,
        tokenizer: Tokenizer,
        style: CallFormat,
        tools: list[Tool],
    ) -> None:
        self._body = body
        self._tokenizer = tokenizer
        self._has_tools = bool(tools)
        names = {tool.function.name for tool in tools}
        self._parsers: dict[int, ToolParser] = defaultdict(
            lambda: ToolParser(style, names, parallel=body.parallel_tool_calls)
        )

    def __call__(self, delta: Delta) -> Fields:
        message: Fields = {"role": "assistant"} if delta.is_first else {}
        message["content"] = delta.text
        logprobs = chat_logprobs(self._tokenizer, delta.tokens) if self._body.logprobs else None
        fields: Fields = {
            "delta" if self._body.stream else "message": message,
            "logprobs": logprobs,
        }
        if self._has_tools:
            parser = self._parsers[delta.choice.index]
            content, pieces = parser.add(delta.text, final=delta.finish_reason is not None)
            message["content"] = content or (None if parser.calls else "")
            if pieces:
                message["tool_calls"] = [self._call(piece) for piece in pieces]
            if parser.calls and delta.finish_reason == "stop":
                fields["finish_reason"] = "tool_calls"
        return fields

    def _call(self, piece: CallPiece) -> Fields:
        call: Fields = {"index": piece.position} if self._body.stream else {}
        if piece.name is None:
            return call | {"function": {"arguments": piece.arguments}}
        function = {"name": piece.name, "arguments": piece.arguments}
        return call | {"id": new_call_id(), "type": "function", "function": function}
