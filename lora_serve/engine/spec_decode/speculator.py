"""Decides which drafts are worth a place in the next step.

A step is taken to cost `Capacity.step_overhead`, plus one for each of its tokens. A draft pays if
its chance of being accepted is more than the tokens that the batch would make in the time that it
takes. So a lone request gambles on weak drafts, and a large batch takes only those that are near
certain. No clock is read, so the same requests always get the same drafts.
"""

from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple

from lora_serve.engine.capacity import Capacity
from lora_serve.engine.request import Request
from lora_serve.engine.sched.scheduler import Scheduler
from lora_serve.engine.sequence import Sequence
from lora_serve.engine.spec_decode.lookup import NgramProposer, PredictionProposer
from lora_serve.engine.spec_decode.proposer import DraftLimits, Proposal, Proposer

_MIN_CHANCE = 0.1
"""No less likely draft is made. Even where a row is nearly free, it takes work on the host."""
_SERIAL_COST = 0.15
"""The share of a step for which a GPU waits, if the next step cannot be scheduled meanwhile."""


class Candidate(NamedTuple):
    """A sequence that has proposers, and whose last token is new."""

    seq: Sequence
    guesses: list[int]
    """From its adapter's Medusa heads, if it has any."""


def start_drafting(scheduler: Scheduler, seq: Sequence) -> None:
    """Give a new sequence its proposers, and drafts to follow its prompt."""
    seq.proposers = _proposers_for(seq.request, scheduler.capacity)
    if seq.proposers:
        renew_drafts(scheduler, [Candidate(seq, [])])


def renew_drafts(scheduler: Scheduler, candidates: list[Candidate]) -> None:
    """Give each of these sequences its best proposal, if that pays, and otherwise no drafts."""
    for candidate in candidates:
        candidate.seq.draft_token_ids = []
    if not candidates or not scheduler.num_spare_rows:
        return

    min_chance = _break_even_chance(scheduler.capacity, scheduler.expected_batch_size)
    best: dict[Sequence, Proposal] = {}
    for seq, guesses in candidates:
        limits = DraftLimits(_max_num_drafts(seq, scheduler.capacity), min_chance)
        proposals = [proposer.propose(seq.token_ids, guesses, limits) for proposer in seq.proposers]
        if offers := [proposal for proposal in proposals if proposal.token_ids]:
            best[seq] = max(offers, key=attrgetter("num_expected"))
    if not best or not _is_worth_serial_steps(scheduler, best.values()):
        return

    for seq, proposal in best.items():
        if seq.num_in_flight_tokens:  # Its drafts would follow a token that is not yet known.
            scheduler.await_last_step()
        else:
            seq.draft_token_ids = proposal.token_ids


def _proposers_for(request: Request, capacity: Capacity) -> list[Proposer]:
    proposers: list[Proposer] = []
    if request.prediction_token_ids:
        num_prompt_tokens = len(request.prompt_token_ids)
        proposers.append(PredictionProposer(request.prediction_token_ids, num_prompt_tokens))
    if capacity.speculative == "ngram":
        proposers.append(NgramProposer())
    return proposers


def _max_num_drafts(seq: Sequence, capacity: Capacity) -> int:
    """Return how many drafts may follow a sequence, within its length and its rotary table."""
    num_drafts = seq.request.max_tokens - seq.num_output_tokens - 1
    if capacity.long_rope_len is not None and not seq.rope_offset:
        num_drafts = min(num_drafts, capacity.long_rope_len - len(seq.token_ids))
    return max(num_drafts, 0)


def _break_even_chance(capacity: Capacity, num_seqs: int) -> float:
    """Return the least chance of being accepted at which a draft pays, in a batch of this size."""
    tokens_per_row_time = num_seqs / (capacity.step_overhead + num_seqs)
    if not capacity.has_state:
        return max(tokens_per_row_time, _MIN_CHANCE)
    # An accepted draft is fed once more, to enter the recurrent state.
    return max(tokens_per_row_time / (1 - tokens_per_row_time), _MIN_CHANCE)


def _is_worth_serial_steps(scheduler: Scheduler, proposals: Iterable[Proposal]) -> bool:
    """Tell whether the drafts gain more than the whole batch loses by no longer overlapping."""
    if scheduler.capacity.max_in_flight == 1:
        return True
    num_expected = sum(proposal.num_expected for proposal in proposals)
    if num_expected >= _SERIAL_COST * scheduler.expected_batch_size:
        return True
    return any(seq.needs_tokens_on_host for seq in scheduler.running)
