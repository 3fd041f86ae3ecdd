"""From a step's result to each sequence's new tokens."""

from lora_serve.engine.plan import ScheduledSeq, StepPlan, StepResult
from lora_serve.engine.request import FinishReason, Output, Token
from lora_serve.engine.sched.scheduler import Scheduler
from lora_serve.engine.sched.sequence import Sequence
from lora_serve.errors import GenerationError


def apply_result(
    scheduler: Scheduler, chunks: list[ScheduledSeq], plan: StepPlan, result: StepResult
) -> list[Output]:
    """Advance the sequences, and remove those that ended."""
    outputs = []
    starts = plan.logits_start_loc.tolist()
    drafts = {
        logit: tokens
        for (logit, _), tokens in zip(plan.drafters, result.draft_token_ids, strict=True)
    }
    for (sequence, rows), first, end in zip(chunks, starts, starts[1:], strict=False):
        if output := _apply(scheduler, sequence, rows, range(first, end), result, drafts):
            outputs.append(output)
            if output.is_last:
                scheduler.remove(sequence)
    scheduler.counters.num_steps += 1
    return outputs


def _apply(
    scheduler: Scheduler,
    sequence: Sequence,
    rows: int,
    logits: range,
    result: StepResult,
    new_drafts: dict[int, list[int]],
) -> Output | None:
    request = sequence.request
    sampled = max(0, sequence.num_computed_tokens + rows - len(sequence.token_ids) + 1)
    if scored := logits[: len(logits) - sampled]:
        if any(result.token_ids[logit] < 0 for logit in scored):
            return _not_finite(sequence)
        sequence.prompt_logprobs += (
            _token(result, logit, request.params.prompt_logprobs) for logit in scored
        )
        sequence.num_unscored_tokens -= len(scored)
    if not sampled:
        scheduler.advance(sequence, rows)
        return None

    is_first = not sequence.num_output_tokens
    tokens: list[Token] = []
    finish_reason: FinishReason | None = None if request.max_tokens else "length"
    drafts, first = sequence.draft_token_ids[: sampled - 1], logits.stop - sampled
    # A draft that equals the model's own pick makes the next row's pick valid too.
    while not finish_reason and (
        not tokens or drafts[len(tokens) - 1 : len(tokens)] == [tokens[-1].id]
    ):
        token = _token(result, first + len(tokens), request.params.logprobs)
        if token.id < 0:
            return _not_finite(sequence)
        tokens.append(token)
        finish_reason = sequence.append(token.id)
    accepted = max(0, len(tokens) - 1)
    scheduler.advance(sequence, rows - len(drafts) + accepted)
    if first in new_drafts:
        sequence.draft_token_ids = new_drafts[first][
            : max(0, request.max_tokens - sequence.num_output_tokens - 1)
        ]

    prompt = (
        (tuple(sequence.prompt_logprobs), sequence.num_cached_tokens or 0) if is_first else ((), 0)
    )
    return Output(request.id, tuple(tokens), finish_reason, *prompt, len(drafts), accepted)


def _token(result: StepResult, logit: int, top: int | None) -> Token:
    if top is None:
        return Token(result.token_ids[logit])
    likeliest = zip(result.top_token_ids[logit][:top], result.top_logprobs[logit], strict=False)
    return Token(result.token_ids[logit], result.logprobs[logit], tuple(likeliest))


def _not_finite(sequence: Sequence) -> Output:
    reason = (
        "the model's logits were not finite; the adapter or the dtype may overflow on this input"
    )
    return Output(sequence.request.id, error=GenerationError(reason))
