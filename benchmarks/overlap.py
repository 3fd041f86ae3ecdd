"""Measures how long a GPU would wait for the host between decode steps. It needs no GPU.

The real engine and worker run over a simulated device, on which a step takes 7 ms. Each sequence
has its own adapter, top-p and a repetition penalty. As in a server, the worker has a process of its
own, and another thread encodes each step's outputs. With --in-process they share one, as in LLM.
"""

import os
import random
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from queue import SimpleQueue

os.environ["TRITON_INTERPRET"] = "1"  # It lets the Triton backend take tensors on the CPU.
os.environ["CUDA_VISIBLE_DEVICES"] = ""

import torch
from harness.gpu.model import RandomModel, random_adapter, spec_of
from harness.gpu.shards import ProcessShards
from harness.pairs import Result, interleave
from harness.script import Report, add_pairs_argument, argument_parser, positive
from harness.simulated_device import NARROW_LLAMA, SimulatedDevice

from lora_serve.cluster.transport.codec import encode
from lora_serve.cluster.transport.messages import Outputs
from lora_serve.cluster.workers.interpreter import tune_replica
from lora_serve.config import EngineConfig
from lora_serve.engine.admission import ModelLimits, admit
from lora_serve.engine.engine import Engine
from lora_serve.engine.request import Output
from lora_serve.engine.sampling_params import SamplingParams
from lora_serve.engine.sched.fair_share import FairSharePolicy
from lora_serve.model.distributed import SingleRank
from lora_serve.worker.startup.settings import OVERLAP_VARIABLE
from lora_serve.worker.uniproc_executor import UniProcExecutor

PROMPT_TOKENS = 512
NUM_SETTLING_STEPS = 10
SPEC = spec_of(NARROW_LLAMA)
CONFIG = EngineConfig(
    model="random",
    dtype="float32",
    kernel_backend="triton",
    max_model_len=2048,
    max_num_batched_tokens=4096,
    pool_memory="4GiB",
)
PARAMS = SamplingParams(max_tokens=None, top_p=0.9, repetition_penalty=1.1)


class Side:
    """One engine and its worker, with or without overlap."""

    def __init__(self, stack: ExitStack, *, overlaps: bool, in_process: bool) -> None:
        os.environ[OVERLAP_VARIABLE] = str(int(overlaps))
        self._device = SimulatedDevice()
        model = RandomModel(NARROW_LLAMA)
        if in_process:
            worker = self._device.start_worker(CONFIG, model, SingleRank(), torch.device("cpu"))
            executor, capacity = UniProcExecutor(worker), worker.capacity
        else:
            executor = ProcessShards(CONFIG, model, 1, self._device.start_worker)
            capacity = stack.enter_context(executor).started.capacity
        self._news: SimpleQueue[list[Output] | BaseException] = SimpleQueue()
        self._engine = Engine(
            executor, capacity, None, self._news.put, self._news.put, FairSharePolicy()
        )
        stack.callback(self._engine.close)

    def idle_percent(self, num_seqs: int, num_steps: int) -> float:
        """Start the sequences, and watch the device for `num_steps` once all of them decode."""
        limits = ModelLimits.of(SPEC, CONFIG.max_model_len)
        requests = [
            admit(_prompt(), PARAMS, random_adapter(SPEC, number, rank=16), limits)
            for number in range(num_seqs)
        ]
        self._engine.add_requests(*requests)
        while len(self._next_outputs()) < num_seqs:
            pass
        self._follow(NUM_SETTLING_STEPS, num_seqs)
        before = self._device.read_clock()
        self._follow(num_steps, num_seqs)
        after = self._device.read_clock()

        for request in requests:
            self._engine.abort_request(request.id)
        self._engine.snapshot().result()
        while not self._news.empty():
            self._next_outputs()
        return 100 * after.idle_share_since(before)

    def _follow(self, num_steps: int, num_seqs: int) -> None:
        for _ in range(num_steps):
            if len(self._next_outputs()) != num_seqs:
                raise RuntimeError("a sequence missed a step")

    def _next_outputs(self) -> list[Output]:
        news = self._news.get()
        if isinstance(news, BaseException):
            raise news
        if ended := [output for output in news if output.is_last]:
            raise RuntimeError(f"a sequence ended before the measurement did: {ended[0]}")
        encode(Outputs(list(enumerate(news))))
        return news


def _prompt() -> list[int]:
    return random.choices(range(SPEC.vocab_size), k=PROMPT_TOKENS)


def measure(
    batches: list[int], num_steps: int, num_pairs: int, in_process: bool
) -> Iterator[Result]:
    with ExitStack() as stack:
        sides = {
            "overlapped": Side(stack, overlaps=True, in_process=in_process),
            "serial": Side(stack, overlaps=False, in_process=in_process),
        }
        if not in_process:
            tune_replica()
        for num_seqs in batches:
            runs = {
                label: partial(side.idle_percent, num_seqs, num_steps)
                for label, side in sides.items()
            }
            for label, percents in interleave(runs, num_pairs).items():
                yield Result(f"Device idle, batch {num_seqs}, {label}", percents, unit="%")


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--batches", nargs="+", type=positive, default=[1, 32, 256], metavar="N")
    parser.add_argument("--steps", type=positive, default=400, help="in each run (default: 400)")
    add_pairs_argument(parser)
    parser.add_argument("--in-process", action="store_true")
    args = parser.parse_args()
    if max(args.batches) > CONFIG.max_num_seqs or args.steps > 1000:
        parser.error(f"there is room for {CONFIG.max_num_seqs} sequences and 1000 steps")

    report = Report(args.json)
    for result in measure(args.batches, args.steps, args.pairs, args.in_process):
        report.add(result)
    report.finish()


if __name__ == "__main__":
    main()
