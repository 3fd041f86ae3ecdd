"""The request fields that OpenAI's completions and chat completions have in common."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from lora_serve.api.http.request_model import Name, RequestModel, TokenIds, only
from lora_serve.api.sampling import SamplingRequest, as_user_id
from lora_serve.engine.sampling_params import MAX_TOP_LOGPROBS
from lora_serve.serving import limits
from lora_serve.text.tokenizer import Json

_Prompt = str | TokenIds
Prompts = _Prompt | Annotated[list[_Prompt], Field(max_length=limits.MAX_SEQUENCES, fail_fast=True)]
"""One prompt or several, each as text or as token ids."""
NumAlternatives = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


def as_prompt_list(prompts: Prompts) -> list[_Prompt]:
    is_one = isinstance(prompts, str) or not prompts or isinstance(prompts[0], int)
    return [prompts] if is_one else prompts  # type: ignore[list-item, return-value]


class StreamOptions(RequestModel):
    """Where a stream reports its usage."""

    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Any = None


class JsonSchema(RequestModel):
    """The schema that an answer must fit."""

    definition: dict[str, Any] = Field({}, alias="schema")
    name: str = ""
    description: str = ""
    strict: bool = True
    """The schema is enforced either way."""


class ResponseFormat(RequestModel):
    """Whether an answer is free text, any JSON object, or a value of a schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _match_type(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("must have a json_schema exactly when that is its type")
        return self


class HostingFields(RequestModel):
    """The fields that steer OpenAI's storage, billing and caches. None changes a reply."""

    prompt_cache_key: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None
    safety_identifier: Any = None
    service_tier: Any = None
    store: Any = None


class GenerationRequest(SamplingRequest):
    """The fields of both routes."""

    n: int = Field(1, ge=1, le=limits.MAX_N)
    response_format: ResponseFormat | None = None
    stream_options: StreamOptions = StreamOptions()
    prompt_logprobs: NumAlternatives | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    request_id: Name | None = None
    """The end of the reply's `id`. The default is the `X-Request-Id`."""

    best_of: Annotated[int, only(1)] = 1
    use_beam_search: Annotated[bool, only(False)] = False
    length_penalty: Annotated[float, only(1)] = 1
    user: Any = None
    # Hints for the routers in front of vLLM and Dynamo.
    session_id: Any = None
    nvext: Any = None

    def user_id(self) -> str:
        return as_user_id(self.user)

    def answer_schema(self) -> Json | None:
        """Return the JSON schema that `response_format` asks for, if any."""
        if self.response_format is None or self.response_format.type == "text":
            return None
        json_schema = self.response_format.json_schema
        return json_schema.definition if json_schema else {"type": "object"}
