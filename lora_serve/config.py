"""The settings behind the command line, the Serve YAML `args` and `LLM`."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)

from lora_serve.checkpoint.spec import ModelSpec
from lora_serve.errors import ConfigError

Key = Annotated[SecretStr, Field(min_length=1)]
LogFormat = Literal["text", "json"]
ToolCallParser = Literal[
    "gemma4",
    "granite",
    "granite4",
    "hermes",
    "llama3_json",
    "mistral",
    "phi4_mini_json",
    "qwen3_coder",
    "qwen3_xml",
]
ReasoningParser = Literal["deepseek_r1", "gemma4", "mistral", "qwen3"]


def _require_whole_size(size: object) -> object:
    """Refuse a size of which pydantic would read only the start: to it, 1,000GB is one byte."""
    if isinstance(size, str) and not re.fullmatch(r"\s*\d*\.?\d+\s*\w*\s*", size):
        raise ValueError("must be one number and its unit, as in 1.5GiB")
    return size


Size = Annotated[ByteSize, BeforeValidator(_require_whole_size)]


class EngineConfig(BaseModel):
    """What one replica needs to know."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    model: str
    """The base model: a folder, or a Hub repository as org/name or org/name@revision."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """How weights and adapters are stored. The CPU always computes in float32."""
    quantization: Literal["int8", "int4", "nf4"] | None = None
    """Quantise the base while it loads. A checkpoint that is already quantised needs no flag."""
    kernel_backend: Literal["auto", "triton", "cpu", "portable"] = "auto"
    """The default is triton on a GPU and cpu otherwise."""
    max_model_len: Annotated[int, Field(ge=2)] | None = None
    """The most tokens in a prompt and its reply. The default is the model's own length."""
    max_num_seqs: PositiveInt = 256
    """The most sequences that a replica runs at once."""
    max_num_batched_tokens: PositiveInt | None = None
    """The most tokens in one step. The default is 512 on the CPU and 4096 on a GPU."""
    pool_memory: Annotated[Size, Field(gt=0)] | None = None
    """Memory for KV and adapters on each shard, as in 2GiB. The default suits the device."""
    max_loras: PositiveInt | None = None
    """An optional cap on the adapters resident on a replica."""
    speculative: Literal["ngram"] | None = None
    """Draft tokens from each request's own text. Replies stay the same, and may come sooner."""
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = "raw_logprobs"
    """Report the model's own log-probabilities, or those after penalties, temperature and top-p."""
    ignore_adapter_settings: list[str] = []
    """Unknown keys of adapter_config.json that change no result, and so refuse no adapter."""

    def check_against(self, spec: ModelSpec) -> None:
        """Refuse settings that the model rules out. Its config is enough, so no weight is read."""
        self.context_length(spec)
        scheme = spec.quantization_scheme
        if scheme and self.quantization not in (None, scheme):
            raise ConfigError(
                f"the checkpoint is already quantised ({scheme}), and is served as it is; "
                "drop --quantization, or give the original model"
            )

    def context_length(self, spec: ModelSpec) -> int:
        """Return `max_model_len`, checked against the model's limit, or the model's own length."""
        if self.max_model_len and self.max_model_len > spec.length_limit:
            reason = f": {spec.length_limit_reason}" if spec.length_limit_reason else ""
            raise ConfigError(
                f"max_model_len is {self.max_model_len}, "
                f"but the model's limit is {spec.length_limit}{reason}"
            )
        return self.max_model_len or spec.max_position_embeddings

    @classmethod
    def parse(cls, settings: dict[str, Any]) -> Self:
        """Validate `settings`. An error names each bad one, but not its value: it may be a key."""
        try:
            return cls.model_validate(settings)
        except ValidationError as error:
            raise ConfigError("; ".join(map(_describe_problem, error.errors()))) from None


def _describe_problem(problem: Mapping[str, Any]) -> str:
    message = problem["msg"].removeprefix("Value error, ")
    return f"{problem['loc'][0]}: {message}" if problem["loc"] else message


def _key_from_environment(variable: str) -> SecretStr | None:
    key = os.environ.get(variable)
    return SecretStr(key) if key else None


class ServerConfig(EngineConfig):
    """What the whole cluster needs to know."""

    served_model_name: Annotated[str, Field(min_length=1)] | None = None
    """The base model's name in the API. The default is the model as given."""
    adapter_dir: str | None = None
    """A folder whose subfolders are served under their names, each read on first use."""
    lora_modules: dict[str, str] = {}
    """Adapters to load at start, as NAME=PATH. A path is a folder, a Hub repository or a URL."""
    allow_hub: list[str] = []
    """Hub repositories that a request may name as its model, as patterns like my-org/*."""
    chat_template: Annotated[str, Field(min_length=1)] | None = None
    """A Jinja file: the chat template of the base, and of adapters without their own."""
    tool_call_parser: ToolCallParser | None = None
    """The format of the base's tool calls. The default is the one that its template writes."""
    reasoning_parser: ReasoningParser | None = None
    """Return thinking apart from the answer. Without this, it stays in the content."""
    state_dir: str | None = None
    """A folder or fsspec URL for the registry and the store. The default is a temporary folder."""
    keep_versions: NonNegativeInt = 5
    """Versions of each name that the store keeps, beside the active one and those in routes."""
    replicas: PositiveInt = 1
    """Copies of the model."""
    tensor_parallel_size: PositiveInt = 1
    """Shards in each replica, with one GPU each."""
    max_queued_requests: PositiveInt = 1024
    """The most requests that may wait on a replica. Further ones get 429."""
    api_key: Key | None = Field(default_factory=lambda: _key_from_environment("LORA_SERVE_API_KEY"))
    """The key that clients must send. The default is $LORA_SERVE_API_KEY."""
    admin_key: Key | None = Field(
        default_factory=lambda: _key_from_environment("LORA_SERVE_ADMIN_KEY")
    )
    """The key for the admin routes. The default is $LORA_SERVE_ADMIN_KEY."""
    keyless_admin: bool = False
    """Open the admin routes when no admin key is set. YAML only."""
    keys_file: Annotated[str, Field(min_length=1)] | None = None
    """A YAML file of tenants, each with its key and its names. It is read again as it changes."""
    log_format: LogFormat = "text"
    """How each line of the log is written."""

    @property
    def base_name(self) -> str:
        """The base model's name in the API."""
        return self.served_model_name or self.model

    @field_validator("lora_modules", mode="before")
    @classmethod
    def _split_pairs(cls, modules: object) -> object:
        """Turn the command line's list of NAME=PATH into the dict that YAML gives."""
        if not isinstance(modules, list):
            return modules
        paths: dict[str, str] = {}
        for pair in modules:
            name, _, path = str(pair).partition("=")
            if not name or not path:
                raise ValueError(f"expected NAME=PATH, got {pair!r}")
            if paths.setdefault(name, path) != path:
                raise ValueError(f"{name!r} is given twice")
        return paths

    @model_validator(mode="after")
    def _keep_base_name_free(self) -> Self:
        if self.base_name in self.lora_modules:
            raise ValueError(f"lora_modules: {self.base_name!r} is the base model's name")
        return self

    @model_validator(mode="after")
    def _require_admin_key_for_tenants(self) -> Self:
        if self.keys_file and not self.admin_key:
            raise ValueError("keys_file needs an admin key; set $LORA_SERVE_ADMIN_KEY")
        return self
