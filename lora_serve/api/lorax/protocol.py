"""LoRAX's request models."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from lora_serve.adapters.limits import SUM_PARTS
from lora_serve.api.http.request_model import Name, RequestModel, Seed, Stops, only
from lora_serve.engine.sampling_params import MAX_TOP_LOGPROBS
from lora_serve.serving import limits


class MergedAdapters(RequestModel):
    """A weighted sum of adapters."""

    ids: list[Name] = Field(min_length=1, max_length=SUM_PARTS, fail_fast=True)
    weights: list[float] = Field(fail_fast=True)
    merge_strategy: Name = "linear"
    density: Any = None
    """Only the other strategies read this and the next."""
    majority_sign_method: Any = None

    @field_validator("merge_strategy")
    @classmethod
    def _refuse_others(cls, strategy: str) -> str:
        if strategy != "linear":
            raise ValueError(f"{strategy!r} is not supported; only 'linear' is")
        return strategy

    @model_validator(mode="after")
    def _match_lengths(self) -> Self:
        if len(self.ids) != len(self.weights):
            raise ValueError("must have one weight for each id")
        return self


class LoraxResponseFormat(RequestModel):
    """The JSON schema that the reply must fit."""

    type: Literal["json_object"]
    definition: dict[str, Any] = Field({"type": "object"}, alias="schema")


class GenerateParameters(RequestModel):
    """The adapter, the sampling, and what the reply reports."""

    adapter_id: str = Field("", max_length=limits.MAX_NAME_LENGTH)
    adapter_source: Literal["local", "hub", "s3"] = "hub"
    """Not used: the id alone says where the adapter is."""
    merged_adapters: MergedAdapters | None = None
    api_token: Any = None
    """Not used: the server reads the Hub with its own token."""

    max_new_tokens: int | None = Field(None, ge=1)
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = Field(0, lt=2**31)
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    seed: Seed | None = None
    stop: Stops = Field([])
    ignore_eos_token: bool = False
    truncate: int | None = Field(None, ge=1)
    response_format: LoraxResponseFormat | None = None

    return_full_text: bool = False
    details: bool = False
    decoder_input_details: bool = False
    return_k_alternatives: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)

    best_of: Annotated[int, only(1)] = 1
    typical_p: Annotated[float, only(1.0)] = 1.0
    watermark: Annotated[bool, only(False)] = False


class GenerateRequest(RequestModel):
    """One prompt to continue."""

    inputs: str = Field(min_length=1)
    parameters: GenerateParameters = GenerateParameters()
    stream: bool = False
    """Read only by POST /."""
