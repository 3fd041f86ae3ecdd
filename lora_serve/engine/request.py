"""What goes into the engine and what comes out: tokens, never text."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from lora_serve.engine.sampling_params import SamplingParams
from lora_serve.errors import LoraServeError
from lora_serve.identity import AdapterInfo, Classifier


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """One choice for one prompt, with all that its result depends on. `admit` builds it."""

    id: str
    prompt_token_ids: tuple[int, ...]
    params: SamplingParams
    adapter: AdapterInfo | None
    seed: int
    max_tokens: int
    eos_token_ids: frozenset[int]
    choice: int = 0
    """Which of a prompt's `n` choices this is."""
    cache_salt: str = ""
    """Only requests with the same salt and the same tenant share cached prefixes."""
    tenant: str = ""
    """Whose share of the replica it counts against. Empty on a server without tenants."""
    tenant_weight: float = 1.0
    """The size of that share, relative to the other tenants'."""
    priority: int = 0
    """Its place among the requests of the same share. Lower goes first."""
    prediction_token_ids: tuple[int, ...] = ()
    """The reply that the client expects. It is a source of drafts, and changes no result."""
    output_token_ids: tuple[int, ...] = ()
    """What the client already has, when the request continues on another replica."""

    @property
    def classifier(self) -> Classifier | None:
        """Set if the request is for its adapter's logits after the prompt, and for no tokens."""
        return self.adapter.classifier if self.adapter else None

    @property
    def share(self) -> str:
        """Names those with whom it is served as one: its tenant, or else its model."""
        return self.tenant or (self.adapter.digest if self.adapter else "")


class Token(NamedTuple):
    """A token, with its log-probability and the likeliest alternatives if they were asked for.

    Log-probabilities are the model's own, unless `logprobs_mode` asks for those of the sampler.
    """

    id: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()


FinishReason = Literal["stop", "length"]


class Timing(NamedTuple):
    """What a replica spent on a request before its first output. The rest was queueing."""

    load_seconds: float
    """While it waited, its adapter was being read or copied for this long."""
    prefill_seconds: float
    """From its first start to its first output."""


class Output(NamedTuple):
    """What one step added to a request. The last one has a `finish_reason` or an `error`."""

    request_id: str
    tokens: tuple[Token, ...] = ()
    """Ends with the end token when the reason is "stop"."""
    finish_reason: FinishReason | None = None
    prompt_logprobs: tuple[Token, ...] = ()
    """For the prompt's tokens after the first. All come in the first output."""
    num_cached_tokens: int = 0
    """Prompt tokens that came from the prefix cache. Only in the first output."""
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0
    error: LoraServeError | None = None
    timing: Timing | None = None
    """Only in the first output."""
    replica: str | None = None
    """Where it ran. The ingress adds this to the first output from each replica."""
    label_logits: tuple[float, ...] = ()
    """A classifier's result. It comes in the request's only output."""

    @property
    def is_last(self) -> bool:
        return self.finish_reason is not None or self.error is not None
