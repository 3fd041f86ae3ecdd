"""POST /v1/responses."""

from functools import partial

from fastapi import Response

from lora_serve.api.context import Context
from lora_serve.api.http.errors import renaming_params
from lora_serve.api.http.routes import Routes
from lora_serve.api.openai.responses.formatter import ResponseFormatter
from lora_serve.api.openai.responses.items import chat_messages
from lora_serve.api.openai.responses.protocol import (
    AllowedToolsChoice,
    FunctionChoice,
    ResponseRequest,
)
from lora_serve.api.reply import reply
from lora_serve.api.sampling import as_user_id
from lora_serve.serving.inputs import GenerationInput, RequestInfo
from lora_serve.serving.offload import off_loop_if
from lora_serve.text.chat_template import Conversation
from lora_serve.text.tokenizer import ChatOptions
from lora_serve.text.tool_calls import ToolChoice, choose_tools

STATEFUL_PREFIXES = ("/v1/conversations", "/v1/responses/resp_")
"""The paths of OpenAI's routes that need stored state. Their 404 says so."""

_PARAM_NAMES = {
    "max_tokens": "max_output_tokens",
    "messages": "input",
    "prompt": "input",
    "response_format": "text.format",
}


def add_routes(routes: Routes, context: Context) -> None:
    async def create_response(request: ResponseRequest, info: RequestInfo) -> Response:
        """Reply to a conversation in the Responses protocol. Nothing is stored."""
        convert = partial(_generation_input, request, info, context.config.base_name)
        with renaming_params(_PARAM_NAMES):
            generation = await context.pipeline.prepare(await off_loop_if(info.is_large, convert))
        formatter = ResponseFormatter(request, info, generation)
        return await reply(generation, formatter, stream=request.stream)

    routes.add_post("/v1/responses", ResponseRequest, create_response)


def _generation_input(
    request: ResponseRequest, info: RequestInfo, base_name: str
) -> GenerationInput:
    tool_choice = _tool_choice(request)
    conversation = Conversation(
        chat_messages(request.instructions, request.input),
        [tool.as_tool() for tool in request.tools] if tool_choice else [],
        ChatOptions(variables=request.chat_template_kwargs),
        reasoning_effort=request.reasoning.effort,
    )
    return GenerationInput(
        info=info,
        model=request.model_ref(base_name),
        prompts=[conversation],
        prompt_param="input",
        params=request.sampling_params(max_tokens=request.max_output_tokens, logprobs=None),
        add_special_tokens=False,
        schema=request.text.format.answer_schema(),
        tool_choice=tool_choice,
        text_options=request.text_options(),
        cache_salt=request.cache_salt,
        user=as_user_id(request.user),
        priority=request.priority,
    )


def _tool_choice(request: ResponseRequest) -> ToolChoice | None:
    functions = [tool.as_function() for tool in request.tools]
    parallel = request.parallel_tool_calls
    match request.tool_choice:
        case FunctionChoice(name=name):
            return choose_tools(functions, "required", names=[name], parallel=False)
        case AllowedToolsChoice(mode=mode, tools=allowed):
            names = [function.name for function in allowed]
            return choose_tools(functions, mode, names=names, parallel=parallel)
        case mode:
            return choose_tools(functions, mode, parallel=parallel)
