"""The request fields that OpenAI's completions and chat completions have in common."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from lora_serve.adapters.limits import SUM_PARTS
from lora_serve.api.http.request_model import Name, RequestModel, Seed, Stop, Stops, TokenIds, only
from lora_serve.engine.sampling_params import SamplingParams
from lora_serve.errors import RequestError
from lora_serve.serving import limits
from lora_serve.serving.inputs import AdapterSum, ModelRef
from lora_serve.text.output_processor import TextOptions
from lora_serve.text.tokenizer import Json

_TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
_Prompt = str | TokenIds
Prompts = _Prompt | Annotated[list[_Prompt], Field(max_length=limits.MAX_SEQUENCES, fail_fast=True)]
"""One prompt or several, each as text or as token ids."""


def as_prompt_list(prompts: Prompts) -> list[_Prompt]:
    is_one = isinstance(prompts, str) or not prompts or isinstance(prompts[0], int)
    return [prompts] if is_one else prompts  # type: ignore[list-item, return-value]


def as_user_id(user: object) -> str:
    """Return a request's `user` as text of a bounded length. Clients also send numbers."""
    return str(user)[: limits.MAX_NAME_LENGTH] if isinstance(user, str | int) else ""


class ScaledAdapter(RequestModel):
    """One adapter of a weighted sum."""

    name: Name
    scale: float = 1.0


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


class GenerationRequest(RequestModel):
    """The fields of both routes. `SamplingParams` checks the ranges of those that it takes."""

    model: Name
    adapters: list[ScaledAdapter] = Field([], max_length=SUM_PARTS, fail_fast=True)
    n: int = Field(1, ge=1, le=limits.MAX_N)
    temperature: float = 1.0
    top_k: int = Field(0, lt=2**31)
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[_TokenKey, float] = Field(
        {}, max_length=limits.MAX_LOGIT_BIASES, fail_fast=True
    )
    seed: Seed | None = None
    response_format: ResponseFormat | None = None

    stop: Stop | Stops = Field([])
    stop_token_ids: TokenIds = Field([])
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    cache_salt: str = Field("", max_length=limits.MAX_NAME_LENGTH)
    priority: int = Field(0, ge=-(2**63), lt=2**63)

    best_of: Annotated[int, only(1)] = 1
    min_tokens: Annotated[int, only(0)] = 0
    use_beam_search: Annotated[bool, only(False)] = False
    user: Any = None

    def model_ref(self, base_name: str) -> ModelRef:
        if not self.adapters:
            return self.model
        if self.model != base_name:
            raise RequestError(f"with adapters, model must be the base, {base_name!r}", "adapters")
        return AdapterSum([(part.name, part.scale) for part in self.adapters], "adapters")

    def user_id(self) -> str:
        return as_user_id(self.user)

    def answer_schema(self) -> Json | None:
        """Return the JSON schema that `response_format` asks for, if any."""
        if self.response_format is None or self.response_format.type == "text":
            return None
        json_schema = self.response_format.json_schema
        return json_schema.definition if json_schema else {"type": "object"}

    def sampling_params(
        self, *, max_tokens: int | None, logprobs: int | None, prompt_logprobs: int | None = None
    ) -> SamplingParams:
        """Return the sampling parameters, given those that each route spells in its own way."""
        return SamplingParams(
            max_tokens=max_tokens,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias={int(token_id): bias for token_id, bias in self.logit_bias.items()},
            seed=self.seed,
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop),
            ignore_eos=self.ignore_eos,
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
        )

    def text_options(self) -> TextOptions:
        return TextOptions(
            stop_token_ids=frozenset(self.stop_token_ids),
            skip_special_tokens=self.skip_special_tokens,
            include_stop_string=self.include_stop_str_in_output,
        )
