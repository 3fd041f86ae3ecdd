"""The engine in 16 bits against a reference in float32, on a batch that takes every kind of step.

No fixed tolerance suits every dtype and depth. So the reference also runs in the engine's dtype,
and its own rounding error is the yardstick.
"""

import gc
import random
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lora_serve.engine.sampling_params import SamplingParams

from ..pairs import Result
from .engine import Job, Reply, Run, start_replica
from .model import LLAMA_3_8B, TOY, random_adapter, spec_of
from .reference import Reference
from .shards import Started

_RANKS = (8, 16, 64, 20)
_BIASED = dict.fromkeys(range(10, 14), 8.0)
"""A random model seldom repeats itself. These tokens would, so that a penalty decides the pick."""
_SAMPLINGS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.5},
    {"temperature": 0, "logit_bias": _BIASED, "frequency_penalty": 1.0, "presence_penalty": 0.5},
    {"temperature": 1.0, "top_k": 40, "prompt_logprobs": 1},
    {
        "temperature": 0,
        "repetition_penalty": 0.4,
    },  # Below 1 it draws the prompt's tokens in, which shows.
    {"temperature": 0.7, "top_p": 0.6, "logit_bias": _BIASED, "frequency_penalty": 1.5},
    {"temperature": 1.0},
]


class Size(NamedTuple):
    model: dict[str, Any]
    num_requests: int
    max_num_seqs: int
    step_tokens: int
    pool_memory: str
    quantization: str | None = None


# Rounding grows with depth until it hides a fault, and the reference must fit the card in float32.
FULL = Size(
    LLAMA_3_8B | {"num_hidden_layers": 4}, 42, max_num_seqs=16, step_tokens=1024, pool_memory="2GiB"
)
SMOKE = Size(TOY, 14, max_num_seqs=6, step_tokens=64, pool_memory="8MiB")


def make_jobs(size: Size) -> list[Job]:
    """Make more requests than may run, of unequal lengths, so that prefills meet decodes."""
    spec = spec_of(size.model)
    rng = random.Random(0)
    adapters = [None, *(random_adapter(spec, number, rank) for number, rank in enumerate(_RANKS))]
    shared_prefix = rng.choices(range(spec.vocab_size), k=32)
    jobs = []
    for number in range(size.num_requests):
        is_chunked = number % 10 == 1
        length = size.step_tokens * 5 // 4 if is_chunked else rng.randint(2, size.step_tokens // 8)
        prompt = rng.choices(range(spec.vocab_size), k=length)
        if number % 2 == 0:
            prompt = shared_prefix + prompt
        sampling = _SAMPLINGS[number % len(_SAMPLINGS)]
        params = SamplingParams(max_tokens=rng.randint(8, 32), seed=number, logprobs=5, **sampling)
        jobs.append(Job(prompt, params, adapters[number % len(adapters)]))
    return jobs


def generate(size: Size, dtype: str, tp_size: int, backend: str) -> tuple[Run, Started]:
    with start_replica(
        size.model,
        tp_size,
        dtype=dtype,
        kernel_backend=backend,
        max_model_len=4 * size.step_tokens,
        max_num_seqs=size.max_num_seqs,
        max_num_batched_tokens=size.step_tokens,
        pool_memory=size.pool_memory,
        quantization=size.quantization,
    ) as replica:
        return replica.run(make_jobs(size)), replica.started


def judge(
    replies: list[Reply], size: Size, dtype: str, kind: type[Reference], device: torch.device
) -> list[Result]:
    """Feed each reply's own tokens to the reference, so that one close call derails nothing."""
    adapters = list(dict.fromkeys(reply.job.adapter for reply in replies if reply.job.adapter))

    reference = kind(size.model, adapters, getattr(torch, dtype), device, size.quantization)
    rounded = [_expected(reply, _logits(reference, reply)) for reply in replies]
    del reference
    release_memory()

    reference = kind(size.model, adapters, torch.float32, device, size.quantization)
    exact = [_expected(reply, _logits(reference, reply)) for reply in replies]
    errors = [_reported(reply) - wanted for reply, wanted in zip(replies, exact, strict=True)]
    yardstick = torch.cat(rounded) - torch.cat(exact)
    margin = 4 * float(yardstick.abs().max())

    effects = []
    draws = []
    for reply, wanted in zip(replies, exact, strict=True):
        draws += _check_draws(reply, _logits(reference, reply), margin)
        if reply.job.adapter:
            without = _expected(reply, reference.logits(_all_tokens(reply), None))
            effects.append(_rms(without - wanted))
    del reference
    release_memory()

    error = torch.cat(errors).nan_to_num(torch.inf)
    places = torch.tensor([draw.place for draw in draws if draw.place is not None])
    bias = abs(float(places.mean()) - 0.5) * (12 * len(places)) ** 0.5
    return [
        Result("error of log-probabilities", [1000 * _rms(error)], unit="thousandths (RMS)"),
        Result("error over the reference's own", [_rms(error) / _rms(yardstick)], at_most=2),
        Result(
            "worst error over the reference's",
            [float(error.abs().max() / yardstick.abs().max())],
            at_most=3,
        ),
        Result(
            "least effect of an adapter over that rounding",
            [min(effects) / _rms(yardstick)],
            at_least=10,
        ),
        Result(
            "tokens that the sampling rules forbid",
            [sum(not d.is_allowed for d in draws)],
            at_most=0,
            unit="",
        ),
        Result("bias of the random draws", [bias], at_most=4, unit="standard errors"),
    ]


def release_memory() -> None:
    """Leave the card to the next shard's process."""
    gc.collect()
    torch.cuda.empty_cache()


def _all_tokens(reply: Reply) -> list[int]:
    return [*reply.job.prompt, *(token.id for token in reply.tokens)]


def _logits(reference: Reference, reply: Reply) -> Tensor:
    return reference.logits(_all_tokens(reply), reply.job.adapter)


def _scores(reply: Reply) -> list[tuple[int, int, Any]]:
    """List the row of logits, the token and the value of each reported log-probability."""
    first_row = len(reply.job.prompt) - 1 - len(reply.prompt_logprobs)
    return [
        (row, token_id, logprob)
        for row, token in enumerate([*reply.prompt_logprobs, *reply.tokens], first_row)
        for token_id, logprob in [(token.id, token.logprob), *token.top]
    ]


def _reported(reply: Reply) -> Tensor:
    return torch.tensor([logprob for _, _, logprob in _scores(reply)])


def _expected(reply: Reply, logits: Tensor) -> Tensor:
    rows, token_ids, _ = map(list, zip(*_scores(reply), strict=True))
    return (logits[rows, token_ids] - logits.logsumexp(dim=-1)[rows]).cpu()


def _rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt())


class _Draw(NamedTuple):
    is_allowed: bool
    place: float | None
    """Return the share of allowed probability in likelier tokens. Fair draws spread it evenly."""


def _check_draws(reply: Reply, logits: Tensor, margin: float) -> list[_Draw]:
    """Tokens whose logits are within `margin` of each other may change places through rounding."""
    params = reply.job.params
    tokens = _all_tokens(reply)
    num_prompt_tokens = len(reply.job.prompt)
    margin /= min(1, params.repetition_penalty)
    draws = []
    for position in range(num_prompt_tokens, len(tokens)):
        scores = _penalised(logits[position - 1], params, tokens[:position], num_prompt_tokens)
        own = scores[tokens[position]]
        is_surely_likelier = scores > own + margin
        if params.temperature == 0:
            draws.append(_Draw(not is_surely_likelier.any(), None))
            continue

        shares = (scores / params.temperature).softmax(dim=0)
        is_in_top_k = not params.top_k or int(is_surely_likelier.sum()) < params.top_k
        is_in_top_p = float(shares[is_surely_likelier].sum()) < params.top_p + margin

        ordered = shares.sort(descending=True).values[: params.top_k or None]
        allowed_mass = ordered[ordered.cumsum(dim=0) - ordered < params.top_p].sum()
        mass_before = shares[scores > own].sum() + shares[scores == own].sum() / 2
        draws.append(_Draw(is_in_top_k and is_in_top_p, float(mass_before / allowed_mass)))
    return draws


def _penalised(
    logits: Tensor, params: SamplingParams, history: list[int], num_prompt_tokens: int
) -> Tensor:
    """The repetition penalty as transformers defines it, and the rest as OpenAI does."""
    scores = logits.clone()
    seen = scores[history]
    scores[history] = torch.where(
        seen > 0, seen / params.repetition_penalty, seen * params.repetition_penalty
    )
    output = torch.tensor(history[num_prompt_tokens:], dtype=torch.long, device=logits.device)
    counts = output.bincount(minlength=len(scores))
    scores -= params.frequency_penalty * counts + params.presence_penalty * (counts > 0)
    for token_id, bias in params.logit_bias.items():
        scores[token_id] += bias
    return scores
