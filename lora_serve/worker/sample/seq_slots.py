"""What a worker remembers of the sequences that have penalties, so that it is sent only once."""

import numpy as np

from lora_serve.engine.plan import InvalidPlanError, NewSeq, StepPlan
from lora_serve.worker.sample.logits_processors import PenaltyInput


class SeqSlots:
    """Each slot holds one running sequence's penalties and tokens, until its next owner comes."""

    def __init__(self) -> None:
        self._seqs: dict[int, NewSeq] = {}

    def advance(self, plan: StepPlan) -> list[PenaltyInput]:
        """Record the step's tokens, and return the penalties of each row that is to be sampled."""
        for seq in plan.new_seqs:
            self._seqs[seq.slot] = seq._replace(token_ids=seq.token_ids.copy())

        inputs = []
        for seq_index in np.flatnonzero(plan.slots >= 0).tolist():
            seq = self._record_tokens(plan, seq_index)
            first_row, end_row = plan.logits_start_loc[seq_index : seq_index + 2]
            for row in range(first_row, end_row):
                if plan.target_token_ids[row] >= 0:
                    continue
                position = plan.positions[plan.logits_indices[row]]
                history = seq.token_ids[: position + 1]
                inputs.append(PenaltyInput(row, seq.penalties, history, seq.num_prompt_tokens))
        return inputs

    def _record_tokens(self, plan: StepPlan, seq_index: int) -> NewSeq:
        """Write a sequence's tokens by position, as KV is, so a rejected draft is overwritten."""
        slot = int(plan.slots[seq_index])
        seq = self._seqs.get(slot)
        if seq is None:
            raise InvalidPlanError(f"the step plan names slot {slot}, which holds no sequence")
        tokens = slice(plan.query_start_loc[seq_index], plan.query_start_loc[seq_index + 1])
        positions = plan.positions[tokens]
        seq_len = positions[-1] + 1
        if seq_len > len(seq.token_ids):
            seq = seq._replace(token_ids=np.resize(seq.token_ids, 2 * seq_len))
            self._seqs[slot] = seq
        seq.token_ids[positions] = plan.input_ids[tokens]
        return seq
