"""From a step's result to each sequence's new tokens."""

import math
import time
from itertools import pairwise

from lora_serve.engine.plan import StepResult
from lora_serve.engine.request import FinishReason, Output, Timing, Token
from lora_serve.engine.sched.scheduler import Scheduler
from lora_serve.engine.sequence import Sequence
from lora_serve.engine.spec_decode.speculator import Candidate, renew_drafts
from lora_serve.errors import GenerationError

_NOT_FINITE = (
    "the model's logits were not finite; the adapter or the dtype may overflow on this input"
)


def update_from_result(scheduler: Scheduler, result: StepResult) -> list[Output]:
    """Advance the oldest step's sequences, remove those that ended, and return what is new."""
    batch, plan, _ = scheduler.end_step()
    guesses = {
        drafter.logits_row: token_ids
        for drafter, token_ids in zip(plan.drafters, result.draft_token_ids, strict=True)
    }
    logits_bounds = pairwise(plan.logits_start_loc.tolist())
    has_state = scheduler.capacity.has_state
    has_long_rope = scheduler.capacity.long_rope_len is not None

    outputs = []
    candidates = []
    for (seq, num_tokens), (first_row, end_row) in zip(batch, logits_bounds, strict=True):
        seq.num_in_flight_tokens -= num_tokens
        if not seq.is_running:  # It ended after this step was scheduled.
            scheduler.release_if_landed(seq)
            continue

        num_sampled = max(0, seq.num_computed_tokens + num_tokens - len(seq.token_ids) + 1)
        first_sampled_row = end_row - num_sampled
        try:
            if first_row < first_sampled_row:
                _record_prompt_logprobs(seq, result, range(first_row, first_sampled_row))
            if not num_sampled:  # a chunk in the middle of a prompt
                scheduler.advance(seq, num_tokens)
                continue
            output = _accept_tokens(seq, result, first_sampled_row, num_sampled - 1)
        except GenerationError as error:
            outputs.append(Output(seq.request.id, error=error))
            scheduler.remove(seq)
            continue

        # No draft goes into a recurrent state, so the next step feeds accepted ones again.
        num_kept_drafts = 0 if has_state else output.num_accepted_tokens
        scheduler.advance(seq, num_tokens - output.num_draft_tokens + num_kept_drafts)
        scheduler.policy.charge_output(seq, len(output.tokens))
        outputs.append(output)
        if output.finish_reason:
            scheduler.remove(seq)
            continue
        if has_long_rope:
            scheduler.switch_rope_if_long(seq)
        if seq.proposers:
            candidates.append(Candidate(seq, guesses.get(first_sampled_row, [])))
    renew_drafts(scheduler, candidates)
    return outputs


def _record_prompt_logprobs(seq: Sequence, result: StepResult, rows: range) -> None:
    num_logprobs = seq.request.params.prompt_logprobs
    seq.prompt_logprobs += [_read_token(result, row, num_logprobs) for row in rows]
    seq.num_unscored_tokens -= len(rows)


def _accept_tokens(
    seq: Sequence, result: StepResult, first_row: int, num_draft_tokens: int
) -> Output:
    """Append the sampled token, and one more for each draft that the model agrees with."""
    request = seq.request
    is_first_output = not seq.num_output_tokens
    if not (is_first_output or num_draft_tokens):  # Plain decoding is most of a large step.
        token = _read_token(result, first_row, request.params.logprobs)
        return Output(request.id, (token,), seq.append_token(token.id))

    tokens: list[Token] = []
    finish_reason: FinishReason | None = None if request.max_tokens else "length"
    while not finish_reason:
        index = len(tokens)
        token = _read_token(result, first_row + index, request.params.logprobs)
        tokens.append(token)
        finish_reason = seq.append_token(token.id)
        # The next row was computed after this draft, so it holds only if the draft was right.
        matches_draft = index < num_draft_tokens and token.id == seq.draft_token_ids[index]
        if not matches_draft:
            break

    output = Output(request.id, tuple(tokens), finish_reason)
    if seq.num_labels:
        output = output._replace(label_logits=_read_label_logits(result, first_row))
    if num_draft_tokens:
        output = output._replace(
            num_draft_tokens=num_draft_tokens, num_accepted_tokens=len(tokens) - 1
        )
    if is_first_output:
        output = output._replace(
            prompt_logprobs=tuple(seq.prompt_logprobs),
            num_cached_tokens=seq.num_cached_tokens or 0,
            timing=Timing(seq.load_seconds, time.monotonic() - seq.started_at),
        )
    return output


def _read_label_logits(result: StepResult, row: int) -> tuple[float, ...]:
    logits = result.label_logits[row]
    if not all(map(math.isfinite, logits)):
        raise GenerationError(_NOT_FINITE)
    return tuple(logits)


def _read_token(result: StepResult, row: int, num_logprobs: int | None) -> Token:
    token_id = result.token_ids[row]
    if token_id < 0:
        raise GenerationError(_NOT_FINITE)
    if num_logprobs is None:
        return Token(token_id)
    top = zip(result.top_token_ids[row][:num_logprobs], result.top_logprobs[row], strict=False)
    return Token(token_id, result.logprobs[row], tuple(top))
