"""Decides which drafts are worth a place in the next step.

A step is taken to cost `Capacity.step_overhead`, plus one for each of its tokens. A draft pays if
its chance of being accepted is more than the tokens that the batch would make in the time that it
takes. So a lone request gambles on weak drafts, and a large batch takes only those that are near
certain. No clock is read, so the same requests always get the same drafts.
"""

from operator import attrgetter
from typing import NamedTuple

from lora_serve.engine.capacity import MAX_NUM_SCORED_TOKENS, Capacity
from lora_serve.engine.request import Request
from lora_serve.engine.sched.scheduler import Scheduler
from lora_serve.engine.sequence import Sequence
from lora_serve.engine.spec_decode.lookup import NgramProposer, PredictionProposer
from lora_serve.engine.spec_decode.proposer import DraftLimits, Proposal, Proposer

_MIN_CHANCE = 0.1
"""Even where a row is nearly free, a draft takes work on the host."""
_SERIAL_COST = 0.15
"""The share of a step for which a GPU waits, if the next step cannot be scheduled meanwhile."""
_MIN_NUM_ROWS = MAX_NUM_SCORED_TOKENS // 4
"""So many rows can be sampled in the memory that the warm-up needed to score a prompt."""


class Candidate(NamedTuple):
    """A sequence that has proposers, and whose last token is new."""

    seq: Sequence
    guesses: list[int]
    """From its adapter's Medusa heads, if it has any."""


class _Bid(NamedTuple):
    seq: Sequence
    proposal: Proposal


def start_drafting(scheduler: Scheduler, seq: Sequence) -> None:
    """Give a new sequence its proposers, and drafts to follow its prompt."""
    seq.proposers = _proposers_for(seq.request, scheduler.capacity)
    if seq.proposers:
        _assign(scheduler, [Candidate(seq, [])], num_seqs=len(scheduler.seqs))


def renew_drafts(scheduler: Scheduler, candidates: list[Candidate]) -> None:
    """Replace these sequences' drafts, after a step's result."""
    if candidates:
        _assign(scheduler, candidates, num_seqs=max(len(scheduler.running), 1))


def _proposers_for(request: Request, capacity: Capacity) -> list[Proposer]:
    proposers: list[Proposer] = []
    if request.prediction_token_ids:
        num_prompt_tokens = len(request.prompt_token_ids)
        proposers.append(PredictionProposer(request.prediction_token_ids, num_prompt_tokens))
    if capacity.speculative == "ngram":
        proposers.append(NgramProposer())
    return proposers


def _assign(scheduler: Scheduler, candidates: list[Candidate], num_seqs: int) -> None:
    """Give the step's spare rows to the most promising drafts, in a batch of `num_seqs`."""
    for candidate in candidates:
        candidate.seq.draft_token_ids = []
    num_spare_rows = _max_num_rows(scheduler.capacity) - num_seqs
    if num_spare_rows <= 0:
        return

    min_chance = _break_even_chance(scheduler.capacity, num_seqs)
    bids = []
    for seq, guesses in candidates:
        limits = DraftLimits(max(scheduler.max_num_drafts(seq), 0), min_chance)
        proposals = [proposer.propose(seq.token_ids, guesses, limits) for proposer in seq.proposers]
        if offers := [proposal for proposal in proposals if proposal.token_ids]:
            bids.append(_Bid(seq, max(offers, key=attrgetter("num_expected"))))
    if not bids or not _is_worth_serial_steps(scheduler, bids, num_seqs):
        return

    for seq, proposal in sorted(bids, key=attrgetter("proposal.num_expected"), reverse=True):
        if seq.num_in_flight_tokens:  # Its drafts would follow a token that is not yet known.
            scheduler.await_last_step()
        else:
            seq.draft_token_ids = proposal.token_ids[:num_spare_rows]
            num_spare_rows -= len(seq.draft_token_ids)


def _max_num_rows(capacity: Capacity) -> int:
    """Return the most rows of logits that decoding sequences and their drafts may have."""
    return min(max(capacity.max_num_seqs, _MIN_NUM_ROWS), capacity.max_num_batched_tokens)


def _break_even_chance(capacity: Capacity, num_seqs: int) -> float:
    tokens_per_row_time = num_seqs / (capacity.step_overhead + num_seqs)
    if not capacity.has_state:
        return max(tokens_per_row_time, _MIN_CHANCE)
    # An accepted draft is fed once more, to enter the recurrent state.
    return max(tokens_per_row_time / (1 - tokens_per_row_time), _MIN_CHANCE)


def _is_worth_serial_steps(scheduler: Scheduler, bids: list[_Bid], num_seqs: int) -> bool:
    """Tell whether the drafts gain more than the whole batch loses by no longer overlapping."""
    if scheduler.capacity.max_in_flight == 1:
        return True
    if sum(bid.proposal.num_expected for bid in bids) >= _SERIAL_COST * num_seqs:
        return True
    return any(seq.needs_tokens_on_host for seq in scheduler.running)
