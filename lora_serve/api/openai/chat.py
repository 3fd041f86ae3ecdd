"""POST /v1/chat/completions."""

from functools import partial
from typing import Annotated, Any, Literal

from fastapi import Response
from pydantic import Field, model_validator

from lora_serve.api.context import Context
from lora_serve.api.functions import FunctionName
from lora_serve.api.http.json_pieces import Fields
from lora_serve.api.http.request_model import RequestModel, only
from lora_serve.api.http.routes import Routes
from lora_serve.api.openai.conversation import ConversationRequest, TextPart
from lora_serve.api.openai.formatter import OpenAIFormatter
from lora_serve.api.openai.protocol import GenerationRequest, HostingFields
from lora_serve.api.reply import reply
from lora_serve.engine.sampling_params import MAX_TOP_LOGPROBS
from lora_serve.errors import RequestError
from lora_serve.serving import limits
from lora_serve.serving.choice import Choice, Delta
from lora_serve.serving.generation import Generation
from lora_serve.serving.inputs import GenerationInput, RequestInfo
from lora_serve.serving.offload import off_loop_if
from lora_serve.text.parts import ToolCall
from lora_serve.text.tool_calls import ToolChoice, choose_tools


class NamedFunction(RequestModel):
    """A function among the request's tools."""

    name: FunctionName


class NamedToolChoice(RequestModel):
    """The one function that the reply must call."""

    type: Literal["function"]
    function: NamedFunction


class AllowedTools(RequestModel):
    """Some of the request's tools, and whether the reply must call one."""

    mode: Literal["auto", "required"]
    tools: list[NamedToolChoice] = Field(max_length=limits.MAX_TOOLS, fail_fast=True)


class AllowedToolChoice(RequestModel):
    """Narrows what the reply may call. The prompt still offers every tool."""

    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class Prediction(RequestModel):
    """The reply that the client expects. The more of it is right, the sooner the real one comes."""

    type: Literal["content"] = "content"
    content: str | Annotated[list[TextPart], Field(fail_fast=True)]

    @model_validator(mode="before")
    @classmethod
    def _accept_bare_text(cls, prediction: object) -> object:
        return {"content": prediction} if isinstance(prediction, str) else prediction

    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        return "".join(part.text for part in self.content)


class ChatCompletionRequest(HostingFields, GenerationRequest, ConversationRequest):
    """A conversation to reply to."""

    max_tokens: int | None = None
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    tool_choice: Literal["none", "auto", "required"] | NamedToolChoice | AllowedToolChoice = "auto"
    parallel_tool_calls: bool = True
    add_special_tokens: bool = False
    prediction: Prediction | None = None

    modalities: Annotated[Any, only(["text"])] = None
    echo: Annotated[bool, only(False)] = False
    functions: Annotated[Any, only([], instead="tools")] = None
    function_call: Annotated[Any, only("none", instead="tool_choice")] = None
    verbosity: Literal["low", "medium", "high"] | None = None
    """Not read: it is a wish that only OpenAI's own models know."""
    metadata: Any = None
    """Not read: it labels a reply that OpenAI stores."""


def add_routes(routes: Routes, context: Context) -> None:
    async def create_chat_completion(request: ChatCompletionRequest, info: RequestInfo) -> Response:
        """Reply to a conversation, in text, in JSON or with tool calls."""
        convert = partial(_generation_input, request, info, context.config.base_name)
        given = await off_loop_if(info.is_large, convert)
        generation = await context.pipeline.prepare(given)
        del given  # Its copy of the messages may be large, and the reply may take minutes.
        formatter = _ChatFormatter(request, info, generation)
        return await reply(generation, formatter, stream=request.stream)

    routes.add_post("/v1/chat/completions", ChatCompletionRequest, create_chat_completion)


def _generation_input(
    request: ChatCompletionRequest, info: RequestInfo, base_name: str
) -> GenerationInput:
    if request.top_logprobs and not request.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    max_tokens = request.max_completion_tokens
    if max_tokens is None:
        max_tokens = request.max_tokens
    logprobs = request.top_logprobs if request.logprobs else None
    tool_choice = _tool_choice(request)
    return GenerationInput(
        info=info,
        model=request.model_ref(base_name),
        prompts=[request.conversation(with_tools=tool_choice is not None)],
        prompt_param="messages",
        params=request.sampling_params(
            max_tokens=max_tokens, logprobs=logprobs, prompt_logprobs=request.prompt_logprobs
        ),
        n=request.n,
        add_special_tokens=request.add_special_tokens,
        schema=request.answer_schema(),
        tool_choice=tool_choice,
        text_options=request.text_options(),
        prediction=request.prediction.text() if request.prediction else "",
        cache_salt=request.cache_salt,
        user=request.user_id(),
        priority=request.priority,
    )


def _tool_choice(request: ChatCompletionRequest) -> ToolChoice | None:
    """Return the functions that the reply may call, or None if there are none."""
    functions = [tool.function.as_function() for tool in request.tools]
    choice = request.tool_choice
    if isinstance(choice, NamedToolChoice):
        return choose_tools(functions, "required", names=[choice.function.name], parallel=False)
    if isinstance(choice, AllowedToolChoice):
        allowed = choice.allowed_tools
        names = [tool.function.name for tool in allowed.tools]
        parallel = request.parallel_tool_calls
        return choose_tools(functions, allowed.mode, names=names, parallel=parallel)
    return choose_tools(functions, choice, parallel=request.parallel_tool_calls)


class _ChatFormatter(OpenAIFormatter):
    """Writes a choice's `message`, or in a stream its `delta`, and its `logprobs`."""

    def __init__(
        self, request: ChatCompletionRequest, info: RequestInfo, generation: Generation
    ) -> None:
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        reply_id = f"chatcmpl-{request.request_id or info.request_id}"
        super().__init__(request, generation, reply_id=reply_id, kind=kind)
        self._request = request
        self._message_key = "delta" if request.stream else "message"
        self._choices_with_calls: set[int] = set()

    def choice_fields(self, delta: Delta) -> Fields:
        message: Fields = {"role": "assistant"} if delta.is_first else {}
        message["content"] = delta.text
        if reasoning := delta.reasoning:
            # vLLM has renamed the field, and clients read one name or the other.
            message["reasoning"] = message["reasoning_content"] = reasoning
        if delta.tool_calls:
            self._choices_with_calls.add(delta.choice.index)
            message["tool_calls"] = [self._tool_call(call) for call in delta.tool_calls]

        fields: Fields = {self._message_key: message, "logprobs": None}
        if self._request.logprobs:
            fields["logprobs"] = self.logprobs.of_chat(delta.tokens)
        if delta.choice.index in self._choices_with_calls:
            message["content"] = delta.text or None
        if delta.finish and delta.finish.awaits_results:
            fields["finish_reason"] = "tool_calls"
        return fields

    def reply_fields(self, first: Choice) -> Fields:
        fields: Fields = {}
        if self._request.return_token_ids:
            fields["prompt_token_ids"] = first.request.prompt_token_ids
        if (num_alternatives := self._request.prompt_logprobs) is not None:
            fields["prompt_logprobs"] = self.logprobs.of_prompt(first, num_alternatives)
        return fields

    def _tool_call(self, call: ToolCall) -> Fields:
        fields: Fields = {"index": call.position} if self._request.stream else {}
        if call.name is None:
            return fields | {"function": {"arguments": call.arguments}}
        function = {"name": call.name, "arguments": call.arguments}
        return fields | {"id": call.id, "type": "function", "function": function}
