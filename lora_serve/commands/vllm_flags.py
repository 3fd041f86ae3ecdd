"""What each flag of `vllm serve` means here: nothing, another flag, or a refusal with advice."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from lora_serve.engine.capacity import ADAPTER_SHARE
from lora_serve.engine.sampling_params import MAX_TOP_LOGPROBS

_WHOLE_GPU = 0.85
"""From this share up, a user means all of the GPU, which is what a shard takes here."""


class RefusedFlagError(ValueError):
    """The flag has no equivalent. The message says what to use, and never holds a key."""


class Rule(NamedTuple):
    """How one flag is read."""

    num_values: Literal[0, 1, "+", "+ or model"]
    """With the last, the model may follow the values, since our own flag takes only one."""
    translate: Callable[..., list[str]]
    """Gives our own arguments for the flag's values, or none if it changes nothing."""
    why_no_op: str = ""
    """Why it changes nothing, if it may not."""


def _no_op(why: str, *flags: str) -> dict[str, Rule]:
    """Accept flags at any value. One that takes a value is written with an `=` at its end."""
    return {
        flag.removesuffix("="): Rule(1 if flag.endswith("=") else 0, lambda *_: [], why)
        for flag in flags
    }


def _no_op_at(values: Sequence[str], advice: str, *flags: str) -> dict[str, Rule]:
    """Accept flags at the values that ask for what is done anyway, and refuse the others."""

    def translate(value: str) -> list[str]:
        if value not in values:
            raise RefusedFlagError(advice)
        return []

    return dict.fromkeys(flags, Rule(1, translate, "that is how it is anyway"))


def _refused(advice: str, *flags: str) -> dict[str, Rule]:
    def translate(*_: str) -> list[str]:
        raise RefusedFlagError(advice)

    return dict.fromkeys(flags, Rule(0, translate))


def _renamed(own_flag: str, *flags: str) -> dict[str, Rule]:
    return dict.fromkeys(flags, Rule(1, lambda value: [f"{own_flag}={value}"]))


def _single(flag: str, advice: str) -> dict[str, Rule]:
    """Pass on a flag that takes several values in vLLM, and one here."""

    def translate(value: str, *more: str) -> list[str]:
        if more:
            raise RefusedFlagError(advice)
        return [f"{flag}={value}"]

    return {flag: Rule("+ or model", translate)}


def _count(text: str) -> str:
    """Spell out a number as vLLM reads it: 8k is 8000, and 8K is 8192. Other text is kept."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?)([kmgtKMGT])", text)
    if not match:
        return text
    number, suffix = match.groups()
    base = 1024 if suffix.isupper() else 1000
    return str(round(float(number) * base ** (1 + "kmgt".index(suffix.lower()))))


def _max_model_len(value: str) -> list[str]:
    return [] if value in ("auto", "-1") else [f"--max-model-len={_count(value)}"]


def _dtype(value: str) -> list[str]:
    own_names = {"half": "float16", "float": "float32"}
    return [f"--dtype={own_names.get(value, value)}"]


def _quantization(value: str) -> list[str]:
    if value.removesuffix("_marlin") in ("awq", "gptq", "compressed-tensors"):
        return []
    if value == "fp8":
        raise RefusedFlagError("an FP8 checkpoint needs no flag; to quantise another, use int8")
    return [f"--quantization={'nf4' if value == 'bitsandbytes' else value}"]


def _lora_modules(*modules: str) -> list[str]:
    return [f"--lora-modules={_as_pair(module)}" for module in modules]


def _as_pair(module: str) -> str:
    """Turn vLLM's JSON form of a module into NAME=PATH."""
    with suppress(ValueError, TypeError, KeyError):
        fields = json.loads(module)
        module = f"{fields['name']}={fields['path']}"
    return module


def _memory_utilization(value: str) -> list[str]:
    with suppress(ValueError):
        if _WHOLE_GPU <= float(value) <= 1:
            return []
    raise RefusedFlagError("to leave room on a GPU, give each shard's pool a size: --pool-memory")


def _kv_cache_memory(value: str) -> list[str]:
    """Size the pool so that this much is left beside the adapter budget."""
    if not re.fullmatch("[0-9]{1,30}", num_bytes := _count(value)):
        raise RefusedFlagError("expected a number of bytes, as in 4G; or use --pool-memory")
    return [f"--pool-memory={int(num_bytes) * ADAPTER_SHARE // (ADAPTER_SHARE - 1)}"]


def _speculative_method(method: object) -> list[str]:
    if method not in ("ngram", "ngram_gpu", "suffix"):
        raise RefusedFlagError("there are no draft models; use --speculative ngram")
    return ["--speculative=ngram"]


def _speculative_config(value: str) -> list[str]:
    method = None
    with suppress(ValueError, TypeError, KeyError):
        method = json.loads(value)["method"]
    return _speculative_method(method)


_MAPPED = {
    **_renamed("--tensor-parallel-size", "-tp"),
    **_renamed("--replicas", "--data-parallel-size", "-dp"),
    **_renamed("--max-queued-requests", "--max-num-queued-reqs"),
    **_single("--served-model-name", "give one; `lora-serve adapters route OTHER NAME` adds more"),
    **_single("--api-key", "give one; --keys-file takes any number"),
    **dict.fromkeys(
        ("--quantization", "-q"), Rule(1, _quantization, "the checkpoint names its own format")
    ),
    **dict.fromkeys(
        ("--gpu-memory-utilization", "--device-memory-utilization"),
        Rule(1, _memory_utilization, "a shard takes up to nine tenths of its GPU"),
    ),
    **dict.fromkeys(("--speculative-config", "-sc"), Rule(1, _speculative_config)),
    "--spec-method": Rule(1, _speculative_method),
    "--dtype": Rule(1, _dtype),
    "--kv-cache-memory-bytes": Rule(1, _kv_cache_memory),
    "--lora-modules": Rule("+", _lora_modules),
    "--max-model-len": Rule(1, _max_model_len, "the default length is lowered to what fits"),
    "--max-num-batched-tokens": Rule(1, lambda n: [f"--max-num-batched-tokens={_count(n)}"]),
}

_NO_OPS = {
    **_no_op(
        "always on",
        "--enable-lora",
        "--enable-auto-tool-choice",
        "--enable-prefix-caching",
        "--enable-chunked-prefill",
        "--enable-prompt-tokens-details",
        "--enable-request-id-headers",
        "--enable-tokenizer-info-endpoint",
        "--enable-scale-out",
        "--language-model-only",
    ),
    **_no_op(
        "adapters need no sizes",
        "--max-lora-rank=",
        "--max-cpu-loras=",
        "--max-lora-cls-labels=",
        "--lora-extra-vocab-size=",
        "--fully-sharded-loras",
    ),
    **_no_op(
        "the engine tunes itself",
        "--enforce-eager",
        "--async-scheduling",
        "--no-async-scheduling",
        "--no-enable-chunked-prefill",
        "--disable-custom-all-reduce",
        "--enable-expert-parallel",
        "-ep",
        "--block-size=",
        "--swap-space=",
        "--attention-backend=",
        "--compilation-config=",
        "-cc=",
        "--optimization-level=",
        "--max-cudagraph-capture-size=",
        "--distributed-executor-backend=",
        "--api-server-count=",
        "--spec-tokens=",
    ),
    **_no_op(
        "the log has one line for each request",
        "--disable-log-requests",
        "--enable-log-requests",
        "--no-enable-log-requests",
        "--disable-log-stats",
        "--disable-uvicorn-access-log",
        "--uvicorn-log-level=",
        "--max-log-len=",
    ),
    **_no_op("no code of a model is ever run", "--trust-remote-code", "--no-trust-remote-code"),
    **_no_op("only a request's own seed fixes its sample", "--seed="),
    **_no_op("requests take turns by fair shares, and then by priority", "--scheduling-policy="),
    **_no_op("sampling defaults are always OpenAI's", "--generation-config="),
    **_no_op("only text is served", "--limit-mm-per-prompt="),
    **_no_op("only adapters can be updated", "--weight-transfer-config="),
    **_no_op("one server generates and classifies", "--runner="),
}

_REFUSED = {
    **_no_op_at(["1"], "use --tensor-parallel-size", "--pipeline-parallel-size", "-pp"),
    **_no_op_at(["auto"], "KV and adapters follow --dtype", "--kv-cache-dtype", "--lora-dtype"),
    **_no_op_at(
        ["auto", "none", "generate", "classify"],
        "only generation and /classify are served",
        "--task",
        "--convert",
    ),
    **_no_op_at(["0"], "to fit a larger model, use --quantization", "--cpu-offload-gb"),
    **_no_op_at(
        ["auto", "hf", "safetensors", "bitsandbytes"],
        "the model must be in transformers' format, with safetensors weights",
        "--load-format",
        "--config-format",
        "--tokenizer-mode",
    ),
    **_no_op_at(
        [str(number) for number in range(MAX_TOP_LOGPROBS + 1)],
        f"a request may ask for {MAX_TOP_LOGPROBS} alternatives at most",
        "--max-logprobs",
    ),
    **_refused("use --kernel-backend cpu, or CUDA_VISIBLE_DEVICES", "--device", "--device-ids"),
    **_refused("use --pool-memory", "--num-gpu-blocks-override"),
    **_refused("set HF_TOKEN", "--hf-token"),
    **_refused("set HF_HUB_CACHE", "--download-dir"),
    **_refused("join a Ray cluster with --ray-address", "--nnodes", "--node-rank", "--headless"),
    **_refused("give requests that must share nothing a cache_salt", "--no-enable-prefix-caching"),
    **_refused("serve without --adapter-dir and --lora-modules", "--no-enable-lora"),
    **_refused(
        "save the change in a copy of the model's folder, and serve that",
        "--tokenizer",
        "--hf-overrides",
        "--hf-config-path",
        "--rope-scaling",
    ),
    **_refused("send the sampling parameters with each request", "--override-generation-config"),
    **_refused("send chat_template_kwargs with each request", "--default-chat-template-kwargs"),
    **_refused("send return_tokens_as_token_ids with each request", "--return-tokens-as-token-ids"),
    **_refused("send stream_options with each request", "--enable-force-include-usage"),
    **_refused("train with top_k 0 and top_p 1, which need no mask", "--return-sampling-mask"),
    **_refused("to share a GPU, leave room on it with --pool-memory", "--enable-sleep-mode"),
    **_refused("there are no plugins; see --tool-call-parser", "--tool-parser-plugin"),
    **_refused(
        "put a proxy in front for TLS, CORS and paths",
        "--ssl-keyfile",
        "--ssl-certfile",
        "--ssl-ca-certs",
        "--allowed-origins",
        "--allow-credentials",
        "--root-path",
        "--middleware",
        "--uds",
    ),
}

RULES = _MAPPED | _NO_OPS | _REFUSED
