"""What a client asks to have generated, in the terms of no protocol."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from lora_serve.engine.admission import Task
from lora_serve.engine.sampling_params import SamplingParams
from lora_serve.serving.metering.record import RequestRecord
from lora_serve.serving.tenants.tenant import ANYONE, Tenant
from lora_serve.text.chat_template import Conversation
from lora_serve.text.output_processor import TextOptions
from lora_serve.text.tokenizer import Json
from lora_serve.text.tool_calls import ToolChoice


@dataclass(frozen=True, slots=True)
class RequestInfo:
    """What the ingress knows of a client's request, whatever its route."""

    request_id: str
    """The `X-Request-Id`. A client may send the same one twice."""
    is_large: bool
    """Whether work in proportion to the body's size would hold up the event loop."""
    tenant: Tenant = ANYONE
    """The caller, as its key says."""
    record: RequestRecord = field(default_factory=RequestRecord)
    """What its log line will say."""
    cleanup: ExitStack = field(default_factory=ExitStack)
    """What to undo when it has ended, however it ends."""


class AdapterSum(NamedTuple):
    """The base model with the weighted sum of several adapters' updates."""

    scales: Sequence[tuple[str, float]]
    """Each adapter's name and scale."""
    param: str
    """The request's field, for errors to name."""


ModelRef = str | AdapterSum
"""The name of the base model or of an adapter, or a sum. An empty name means the base model."""
Prompt = str | Sequence[int] | Conversation


@dataclass(slots=True, kw_only=True)
class GenerationInput:
    """A request to continue each of some prompts `n` times, or to classify each."""

    info: RequestInfo
    model: ModelRef
    prompts: Sequence[Prompt]
    prompt_param: str
    """The request's field that the prompts came in, for errors to name."""
    params: SamplingParams
    """Without a grammar: the pipeline makes that from `schema` and `tool_choice`."""
    clips_max_tokens: bool = False
    """Whether a `max_tokens` past the context's end is lowered, and not refused."""
    task: Task = "generate"
    n: int = 1
    add_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    """Keep only this many tokens of each prompt."""
    truncation_side: Literal["left", "right"] = "left"
    """The end at which the others are cut off."""
    schema: Json | None = None
    """The JSON schema that an answer must fit."""
    tool_choice: ToolChoice | None = None
    """Only for a conversation."""
    text_options: TextOptions = TextOptions()  # noqa: RUF009 (it is frozen)
    prediction: str = ""
    """The reply that the client expects, as a source of drafts."""
    cache_salt: str = ""
    user: str = ""
    """The end user, who always gets the same target of a route. Without one it is random."""
    priority: int = 0
    """Its place among its tenant's requests. Lower goes first."""

    @property
    def tenant(self) -> Tenant:
        return self.info.tenant
