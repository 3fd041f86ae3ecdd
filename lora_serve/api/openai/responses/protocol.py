"""The request of OpenAI's Responses API."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from lora_serve.api.functions import ONLY_FUNCTIONS, FunctionDefinition, FunctionName
from lora_serve.api.http.request_model import NO_STATE, RequestModel, of_types, only, refused
from lora_serve.api.openai.conversation import ReasoningEffort
from lora_serve.api.openai.protocol import HostingFields, JsonSchema
from lora_serve.api.openai.responses.items import Item
from lora_serve.api.sampling import SamplingRequest
from lora_serve.serving import limits
from lora_serve.text.tokenizer import Json

_NO_LOGPROBS = "ask /v1/chat/completions for log-probabilities"
_NO_TRUNCATION = "the history is never shortened for the client"
_is_function = of_types(["function"], ONLY_FUNCTIONS)


def _check_included(name: str) -> str:
    if name == "reasoning.encrypted_content":
        return name
    reason = _NO_LOGPROBS if name.endswith(".logprobs") else ONLY_FUNCTIONS
    raise ValueError(f"is {name!r:.60}, which is not supported: {reason}")


class FunctionTool(FunctionDefinition):
    """A function that is offered to the model."""

    type: Literal["function"]
    allowed_callers: Annotated[Any, only(["direct"])] = None
    defer_loading: Annotated[bool, only(False)] = False
    output_schema: Any = None


class FunctionChoice(RequestModel):
    """A function among the request's tools."""

    type: Literal["function"]
    name: FunctionName


class AllowedToolsChoice(RequestModel):
    """The functions that this reply may call. The prompt lists all, so its prefix stays cached."""

    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[Annotated[FunctionChoice, _is_function]] = Field(
        max_length=limits.MAX_TOOLS, fail_fast=True
    )


_NarrowChoice = Annotated[
    FunctionChoice | AllowedToolsChoice,
    Field(discriminator="type"),
    of_types(["function", "allowed_tools"], ONLY_FUNCTIONS),
]


class TextFormat(JsonSchema):
    """Whether an answer is free text, any JSON object, or a value of a schema."""

    type: Literal["text", "json_object", "json_schema"]

    @model_validator(mode="after")
    def _match_type(self) -> Self:
        if (self.type == "json_schema") != ("definition" in self.model_fields_set):
            raise ValueError("must have a schema exactly when its type is json_schema")
        return self

    def answer_schema(self) -> Json | None:
        if self.type == "text":
            return None
        return self.definition if self.type == "json_schema" else {"type": "object"}


class TextConfig(RequestModel):
    """The form of the answer."""

    format: TextFormat = TextFormat(type="text")
    verbosity: Any = None


class ReasoningConfig(RequestModel):
    """How hard to think. Thinking is returned in full, and never as a summary."""

    effort: ReasoningEffort | None = None
    context: Any = None
    summary: Any = None
    generate_summary: Any = None


class ResponseRequest(HostingFields, SamplingRequest):
    """A conversation to reply to, with its whole history."""

    previous_response_id: Annotated[Any, refused(NO_STATE)] = None
    conversation: Annotated[Any, refused(NO_STATE)] = None
    prompt: Annotated[Any, refused(NO_STATE)] = None
    background: Annotated[bool, refused(NO_STATE, unless=False)] = False
    context_management: Annotated[Any, refused(_NO_TRUNCATION, unless=[])] = None
    truncation: Annotated[str, refused(_NO_TRUNCATION, unless="disabled")] = "disabled"
    top_logprobs: Annotated[int, refused(_NO_LOGPROBS, unless=0)] = 0
    include: list[Annotated[str, AfterValidator(_check_included)]] = Field([], fail_fast=True)
    """Nothing is encrypted: a reasoning item has its text, and can be sent back as it is."""

    input: str | Annotated[list[Item], Field(max_length=limits.MAX_MESSAGES, fail_fast=True)]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=0)
    tools: list[Annotated[FunctionTool, _is_function]] = Field(
        [], max_length=limits.MAX_TOOLS, fail_fast=True
    )
    tool_choice: Literal["none", "auto", "required"] | _NarrowChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    chat_template_kwargs: dict[str, Any] = Field({})
    user: Any = None
    metadata: dict[str, str] = Field({}, fail_fast=True)
    """The response repeats it."""

    # These steer OpenAI's hosted tools and the padding of its streams. Neither changes a reply.
    max_tool_calls: Any = None
    stream_options: Any = None
