"""The requests of Anthropic's Messages API."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from lora_serve.api.anthropic.content import InputMessage, Texts
from lora_serve.api.functions import ONLY_FUNCTIONS, FunctionDefinition, FunctionName
from lora_serve.api.http.request_model import NO_STATE, RequestModel, Stops, of_types, only, refused
from lora_serve.api.sampling import SamplingRequest
from lora_serve.serving import limits
from lora_serve.text.tokenizer import Json

_KEEP_ALL_THINKING = {"type": "clear_thinking_20251015", "keep": "all"}


class ClientTool(FunctionDefinition):
    """A function that is offered to the model."""

    type: Literal["custom"] = "custom"
    parameters: dict[str, Any] = Field(alias="input_schema")
    input_examples: list[dict[str, Any]] = Field([], fail_fast=True)
    allowed_callers: Annotated[Any, only(["direct"])] = None
    defer_loading: Annotated[bool, only(False)] = False
    cache_control: Any = None
    eager_input_streaming: Any = None

    def as_tool(self) -> Json:
        """Show the examples as the schema's own, since templates have no other place for them."""
        tool = super().as_tool()
        if self.input_examples:
            tool["function"]["parameters"]["examples"] = self.input_examples
        return tool


class ToolUseChoice(RequestModel):
    """Whether the reply may call a tool, must call any, must call the named one, or calls none."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: FunctionName | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _match_type(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise ValueError("must have a name exactly when its type is tool")
        return self


class ThinkingConfig(RequestModel):
    """Whether the model thinks first. Thinking counts against `max_tokens`, and no budget."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Any = None
    display: Any = None


class OutputFormat(RequestModel):
    """The schema that an answer must fit."""

    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(RequestModel):
    """The form of the answer, and how hard to think before it."""

    format: OutputFormat | None = None
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None


class ContextManagement(RequestModel):
    """Edits of the history. Only the one that keeps everything is accepted."""

    edits: list[Annotated[Any, only(_KEEP_ALL_THINKING)]] = Field([], fail_fast=True)


class CountTokensRequest(SamplingRequest):
    """A conversation whose prompt is to be counted. The fields for sampling change nothing."""

    thread: Annotated[Any, refused(NO_STATE)] = None
    container: Annotated[Any, refused(ONLY_FUNCTIONS)] = None
    mcp_servers: Annotated[Any, refused(ONLY_FUNCTIONS, unless=[])] = None
    context_management: ContextManagement | None = None

    messages: list[InputMessage] = Field(
        min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True
    )
    system: Texts = ""
    tools: list[Annotated[ClientTool, of_types(["custom"], ONLY_FUNCTIONS, default="custom")]] = (
        Field([], max_length=limits.MAX_TOOLS, fail_fast=True)
    )
    tool_choice: ToolUseChoice = ToolUseChoice()
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: dict[str, Any] = Field({})
    max_tokens: int | None = None
    stop: Stops = Field([], alias="stop_sequences")
    metadata: dict[str, Any] = Field({})
    """Its `user_id` fixes which target of a route answers."""

    # These steer Anthropic's billing, placement and caches. None changes a reply.
    cache_control: Any = None
    diagnostics: Any = None
    inference_geo: Any = None
    service_tier: Any = None
    speed: Any = None


class MessagesRequest(CountTokensRequest):
    """A conversation to reply to."""

    max_tokens: int = Field(ge=0)
    """It may be more than the context has room for. The reply then ends when that is full."""
