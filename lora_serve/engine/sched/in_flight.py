"""Steps that the workers have been given, and whose results are not yet in.

While one runs, the next can be scheduled on top of it. A sequence then goes on from where that
step will leave it, and feeds the token that is being sampled as `PENDING`.
"""

from typing import NamedTuple

from lora_serve.engine.capacity import Capacity
from lora_serve.engine.plan import StepPlan
from lora_serve.engine.sequence import ScheduledSeq


class StepInFlight(NamedTuple):
    batch: list[ScheduledSeq]
    plan: StepPlan
    is_serial: bool
    """Whether the host needs its tokens to schedule the next step."""


def put_in_flight(batch: list[ScheduledSeq], plan: StepPlan, capacity: Capacity) -> StepInFlight:
    """Count a batch's tokens as in flight, and note where each sequence's next token will be."""
    long_rope_len = capacity.long_rope_len
    is_serial = False
    end_rows = plan.logits_start_loc[1:].tolist()
    for (seq, num_tokens), end_row in zip(batch, end_rows, strict=True):
        seq.is_slot_filled = True
        seq.num_in_flight_tokens += num_tokens
        end = seq.num_computed_tokens + seq.num_in_flight_tokens
        if end < len(seq.token_ids):  # a chunk in the middle of a prompt
            continue
        seq.pending_row = end_row - 1
        changes_rotary_table = end == long_rope_len
        if seq.needs_tokens_on_host or seq.draft_token_ids or changes_rotary_table:
            is_serial = True
    return StepInFlight(batch, plan, is_serial)
