"""What a shard remembers of the sequences that have penalties or biases, so that it is sent only once."""

import numpy as np

from lora_serve.engine.plan import InvalidPlanError, NewSeq, StepPlan
from lora_serve.worker.sampler import LogitsProcessorInput


class SeqSlots:
    """Each slot holds one running sequence's settings and tokens. Its next owner overwrites them."""

    def __init__(self) -> None:
        self._seqs: dict[int, NewSeq] = {}

    def advance(self, plan: StepPlan) -> list[LogitsProcessorInput]:
        """Record the step's tokens, and return the adjustment of each logit that is to be sampled."""
        for seq in plan.new_seqs:
            self._seqs[seq.slot] = seq._replace(token_ids=seq.token_ids.copy())
        adjustments = []
        for index in np.flatnonzero(plan.slots >= 0).tolist():
            seq = self._record_tokens(plan, index)
            for logit in range(plan.logits_start_loc[index], plan.logits_start_loc[index + 1]):
                if plan.target_token_ids[logit] < 0:
                    history = seq.token_ids[: plan.positions[plan.logits_indices[logit]] + 1]
                    adjustments.append(
                        LogitsProcessorInput(logit, seq.penalties, history, seq.num_prompt_tokens)
                    )
        return adjustments

    def _record_tokens(self, plan: StepPlan, index: int) -> NewSeq:
        """Write by position, as KV is, so that a rejected draft is overwritten in the next step."""
        slot = int(plan.slots[index])
        seq = self._seqs.get(slot)
        if seq is None:
            raise InvalidPlanError(f"the step plan names slot {slot}, which holds no sequence")
        rows = slice(plan.query_start_loc[index], plan.query_start_loc[index + 1])
        length = plan.positions[rows.stop - 1] + 1
        if length > len(seq.token_ids):
            seq = self._seqs[slot] = seq._replace(token_ids=np.resize(seq.token_ids, 2 * length))
        seq.token_ids[plan.positions[rows]] = plan.input_ids[rows]
        return seq
