"""POST /v1/messages and /v1/messages/count_tokens."""

from functools import partial
from typing import Literal

from fastapi import Response

from lora_serve.api.anthropic.content import chat_messages
from lora_serve.api.anthropic.formatter import MessageFormatter
from lora_serve.api.anthropic.protocol import CountTokensRequest, MessagesRequest
from lora_serve.api.context import Context
from lora_serve.api.http.errors import renaming_params
from lora_serve.api.http.responses import json_response
from lora_serve.api.http.routes import Routes
from lora_serve.api.reply import reply
from lora_serve.api.sampling import as_user_id
from lora_serve.serving.inputs import GenerationInput, RequestInfo
from lora_serve.serving.offload import off_loop_if
from lora_serve.text.chat_template import Conversation
from lora_serve.text.tokenizer import ChatOptions
from lora_serve.text.tool_calls import ToolChoice, choose_tools

PATHS = ("/v1/messages", "/v1/messages/count_tokens")

_PARAM_NAMES = {"response_format": "output_config.format"}
_MODES: dict[str, Literal["none", "auto", "required"]] = {
    "none": "none",
    "auto": "auto",
    "any": "required",
}


def add_routes(routes: Routes, context: Context) -> None:
    async def convert(request: CountTokensRequest, info: RequestInfo) -> GenerationInput:
        work = partial(_generation_input, request, info, context.config.base_name)
        return await off_loop_if(info.is_large, work)

    async def create_message(request: MessagesRequest, info: RequestInfo) -> Response:
        """Reply to a conversation in Anthropic's protocol."""
        with renaming_params(_PARAM_NAMES):
            generation = await context.pipeline.prepare(await convert(request, info))
        formatter = MessageFormatter(request, info, generation)
        return await reply(generation, formatter, stream=request.stream)

    async def count_tokens(request: CountTokensRequest, info: RequestInfo) -> Response:
        """Count the tokens of a conversation's prompt, which need not fit the context."""
        num_tokens = await context.pipeline.count_tokens(await convert(request, info))
        return json_response({"input_tokens": num_tokens})

    routes.add_post("/v1/messages", MessagesRequest, create_message)
    routes.add_post("/v1/messages/count_tokens", CountTokensRequest, count_tokens)


def _generation_input(
    request: CountTokensRequest, info: RequestInfo, base_name: str
) -> GenerationInput:
    tool_choice = _tool_choice(request)
    output_format = request.output_config.format
    return GenerationInput(
        info=info,
        model=request.model_ref(base_name),
        prompts=[_conversation(request, with_tools=tool_choice is not None)],
        prompt_param="messages",
        params=request.sampling_params(max_tokens=request.max_tokens, logprobs=None),
        clips_max_tokens=True,
        add_special_tokens=False,
        schema=output_format.definition if output_format else None,
        tool_choice=tool_choice,
        text_options=request.text_options(),
        cache_salt=request.cache_salt,
        user=as_user_id(request.metadata.get("user_id")),
        priority=request.priority,
    )


def _tool_choice(request: CountTokensRequest) -> ToolChoice | None:
    functions = [tool.as_function() for tool in request.tools]
    choice = request.tool_choice
    if choice.name is not None:
        return choose_tools(functions, "required", names=[choice.name], parallel=False)
    parallel = not choice.disable_parallel_tool_use
    return choose_tools(functions, _MODES[choice.type], parallel=parallel)


def _conversation(request: CountTokensRequest, *, with_tools: bool) -> Conversation:
    """Return the conversation. If it ends with the assistant's text, the reply continues that."""
    messages = chat_messages(request.system, request.messages)
    last = messages[-1]
    is_prefill = last["role"] == "assistant" and "tool_calls" not in last
    if is_prefill and not last["content"] and len(messages) > 1:
        messages.pop()
        is_prefill = False
    options = ChatOptions(
        add_generation_prompt=not is_prefill,
        continue_final_message=is_prefill,
        variables=request.chat_template_kwargs,
    )
    return Conversation(
        messages,
        [tool.as_tool() for tool in request.tools] if with_tools else [],
        options,
        thinking=request.thinking.type != "disabled" if request.thinking else None,
        reasoning_effort=request.output_config.effort,
    )
