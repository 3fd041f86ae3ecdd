"""The request fields that choose a model and sample from it, in OpenAI's and Anthropic's routes."""

from typing import Annotated

from pydantic import Field

from lora_serve.adapters.limits import SUM_PARTS
from lora_serve.api.http.request_model import Name, RequestModel, Seed, Stop, Stops, TokenIds
from lora_serve.engine.sampling_params import SamplingParams
from lora_serve.errors import RequestError
from lora_serve.serving import limits
from lora_serve.serving.inputs import AdapterSum, ModelRef
from lora_serve.text.output_processor import TextOptions

_TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
CacheSalt = Annotated[str, Field(max_length=limits.MAX_NAME_LENGTH)]
Priority = Annotated[int, Field(ge=-(2**63), lt=2**63)]


def as_user_id(user: object) -> str:
    """Return a request's `user` as text of a bounded length. Clients also send numbers."""
    return str(user)[: limits.MAX_NAME_LENGTH] if isinstance(user, str | int) else ""


class ScaledAdapter(RequestModel):
    """One adapter of a weighted sum."""

    name: Name
    scale: float = 1.0


class SamplingFields(RequestModel):
    """How to sample, and where to stop. `SamplingParams` checks the ranges."""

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

    stop: Stop | Stops = Field([])
    stop_token_ids: TokenIds = Field([], max_length=limits.MAX_STOP_TOKEN_IDS)
    min_tokens: int = 0
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    """Not read: no space is ever added to the tokens' own text."""

    def sampling_params(
        self, *, max_tokens: int | None, logprobs: int | None, prompt_logprobs: int | None = None
    ) -> SamplingParams:
        """Return the sampling parameters, given those that each route spells in its own way."""
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return SamplingParams(
            max_tokens=max_tokens,
            min_tokens=self.min_tokens,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias={int(token_id): bias for token_id, bias in self.logit_bias.items()},
            seed=self.seed,
            stop=tuple(filter(None, stops)),  # A form's empty field means that there is none.
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
        )

    def text_options(self) -> TextOptions:
        return TextOptions(
            skip_special_tokens=self.skip_special_tokens,
            include_stop_string=self.include_stop_str_in_output,
        )


class SamplingRequest(SamplingFields):
    """The fields of every such route."""

    model: Name
    adapters: list[ScaledAdapter] = Field([], max_length=SUM_PARTS, fail_fast=True)
    stream: bool = False
    cache_salt: CacheSalt = ""
    priority: Priority = 0

    def model_ref(self, base_name: str) -> ModelRef:
        if not self.adapters:
            return self.model
        if self.model != base_name:
            raise RequestError(f"with adapters, model must be the base, {base_name!r}", "adapters")
        return AdapterSum([(part.name, part.scale) for part in self.adapters], "adapters")
