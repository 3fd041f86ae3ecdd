"""Quantised bases over HTTP, beside llama.cpp's and beside our own 16 bits."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from lora_serve.commands.bench.workloads import Traffic

from ..comparison.runs import TOUCH
from ..contenders.ggml_rounding import quantized_gguf
from ..contenders.servers import LlamaServer, LoraServe
from ..contenders.stage import Stage
from ..inputs import AdapterSet
from ..pairs import Result, interleave, ratios

PEERS = {"int8": "Q8_0", "int4": "Q4_0", "nf4": "16 bits"}
SAMPLING = {"temperature": 0.8, "top_p": 0.95, "top_k": 40, "min_p": 0.05}
"""llama-server's defaults, which both servers are sent."""


class Workload(NamedTuple):
    """Some requests at once, each for an adapter of its own."""

    num_requests: int
    prompt_tokens: int
    output_tokens: int
    is_sampled: bool = False


WORKLOADS = {
    "one request": Workload(1, 32, 64),
    "8 adapters, sampled": Workload(8, 64, 32, is_sampled=True),
    "a long prompt": Workload(1, 2048, 32),
}
SMOKE_WORKLOADS = {"2 adapters, sampled": Workload(2, 8, 4, is_sampled=True)}


def compare(
    quantization: str, adapters: AdapterSet, workloads: dict[str, Workload], num_pairs: int
) -> Iterator[Result]:
    """Yield our tokens per second over the peer's, for each workload."""
    peer = PEERS[quantization]
    ours = partial(LoraServe, "--adapter-dir", adapters.folder, model=adapters.model)
    starts = {quantization: partial(ours, "--quantization", quantization), peer: ours}
    if quantization != "nf4":
        context_len = max(w.prompt_tokens + w.output_tokens for w in workloads.values()) + 8
        gguf = quantized_gguf(adapters.model, peer)
        starts[peer] = partial(LlamaServer, adapters, len(adapters.names), context_len, gguf)

    def tokens_per_second(label: str, workload: Workload) -> float:
        server = stage.use(starts[label])
        models = adapters.names[: workload.num_requests]
        server.send(TOUCH.burst(models))
        calls = Traffic(workload.prompt_tokens, workload.output_tokens).burst(models)
        if workload.is_sampled:
            calls = [replace(call, extra=SAMPLING) for call in calls]
        return server.tokens_per_second(calls)

    with Stage() as stage:
        for title, workload in workloads.items():
            runs = {label: partial(tokens_per_second, label, workload) for label in starts}
            figures = interleave(runs, num_pairs)
            samples = ratios(figures[quantization], figures[peer])
            yield Result(f"{quantization} against {peer}, {title}", samples)
