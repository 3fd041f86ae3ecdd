"""What a worker keeps on its device of the sequences that have penalties, so that it is sent once.

A step writes its inputs into each slot's history by position, as it does KV. So the host need not
know a token for it to be counted, and a rejected draft is overwritten.
"""

from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lora_kernels.metadata import NUM_STRENGTHS, PenaltyMetadata
from lora_serve.engine.capacity import Capacity
from lora_serve.engine.plan import Ints, InvalidPlanError, NewSeq, StepPlan
from lora_serve.model.transfer import upload, upload_all

NO_SLOT = -1


class SeqSlots:
    """Each slot holds one running sequence's penalties and tokens, until its next owner comes."""

    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        num_slots = capacity.max_num_seqs
        self._device = device
        self._shape = (num_slots, capacity.max_model_len)
        self._is_filled = np.zeros(num_slots, bool)
        self._prompt_lens = np.zeros(num_slots, np.int32)
        self._strengths = np.zeros((num_slots, NUM_STRENGTHS), np.float64)
        self._biases = _Biases(num_slots, device)

    @cached_property
    def histories(self) -> Tensor:
        """[num_slots, max_model_len] Tokens by position. The warm-up is the first to use it."""
        return torch.empty(self._shape, dtype=torch.int32, device=self._device)

    def advance(self, plan: StepPlan, input_ids: Tensor) -> Ints:
        """Record a step's tokens, and return the slot of each row of logits that has penalties.

        `input_ids` are the plan's tokens on the device, where none is `PENDING` any more.
        """
        if plan.new_seqs:
            self._fill(plan.new_seqs)
        slots = plan.slots[plan.slots != NO_SLOT]
        if not len(slots):
            return np.full(len(plan.logits_indices), NO_SLOT, np.int32)
        if slots.min() < 0 or slots.max() >= self._shape[0] or not self._is_filled[slots].all():
            raise InvalidPlanError("the step plan names a slot that holds no sequence")

        token_slots = plan.slots.repeat(plan.query_lens)
        tokens = np.flatnonzero(token_slots != NO_SLOT)
        places = token_slots[tokens].astype(np.int64) * self._shape[1] + plan.positions[tokens]
        device_tokens, device_places = upload_all(self._device, tokens, places)
        self.histories.view(-1).index_copy_(0, device_places, input_ids[device_tokens].int())

        is_sampled = plan.target_token_ids < 0
        return np.where(is_sampled, token_slots[plan.logits_indices], NO_SLOT)

    def penalties_of(self, row_slots: Ints, positions: Ints) -> PenaltyMetadata | None:
        """Describe the penalties of some rows of logits, if any has a slot."""
        rows = np.flatnonzero(row_slots != NO_SLOT).astype(np.int32)
        if not len(rows):
            return None
        slots = row_slots[rows]
        seq_lens = positions[rows] + 1
        biases = self._biases
        bias_counts = biases.counts[slots]
        tables = {
            "rows": rows,
            "slots": slots,
            "seq_lens": seq_lens,
            "prompt_lens": self._prompt_lens[slots],
            "bias_starts": biases.starts[slots],
            "bias_counts": bias_counts,
        }
        return PenaltyMetadata(
            **dict(zip(tables, upload_all(self._device, *tables.values()), strict=True)),
            strengths=upload(self._device, self._strengths[slots]),
            histories=self.histories,
            biased_token_ids=biases.token_ids,
            biases=biases.values,
            max_seq_len=int(seq_lens.max()),
            max_bias_count=int(bias_counts.max()),
        )

    def _fill(self, new_seqs: tuple[NewSeq, ...]) -> None:
        """Give slots to their new owners."""
        histories = upload_all(self._device, *(seq.token_ids for seq in new_seqs))
        for seq, history in zip(new_seqs, histories, strict=True):
            penalties = seq.penalties
            self.histories[seq.slot, : len(history)] = history
            self._is_filled[seq.slot] = True
            self._prompt_lens[seq.slot] = seq.num_prompt_tokens
            self._strengths[seq.slot] = (
                penalties.repetition,
                penalties.frequency,
                penalties.presence,
            )
        self._biases.replace(new_seqs)


class _Biases:
    """The logit biases of all slots, end to end on the device."""

    def __init__(self, num_slots: int, device: torch.device) -> None:
        self.starts = np.zeros(num_slots, np.int32)
        self.counts = np.zeros(num_slots, np.int32)
        self.token_ids = torch.zeros(1, dtype=torch.int32, device=device)
        self.values = torch.zeros(1, device=device)

    def replace(self, new_seqs: tuple[NewSeq, ...]) -> None:
        """Drop the biases of these slots' last owners, and add those of the new ones."""
        self.counts[[seq.slot for seq in new_seqs]] = 0
        biased = [seq for seq in new_seqs if len(seq.penalties.biases)]
        if not biased:
            return

        kept = self._close_gaps()
        new_counts = [len(seq.penalties.biases) for seq in biased]
        new_slots = [seq.slot for seq in biased]
        self.starts[new_slots] = list(accumulate(new_counts[:-1], initial=len(kept)))
        self.counts[new_slots] = new_counts

        device = self.values.device
        token_ids = np.concatenate(
            [seq.penalties.biased_token_ids for seq in biased], dtype=np.int32
        )
        values = np.concatenate([seq.penalties.biases for seq in biased])
        device_kept = upload(device, kept)
        self.token_ids = torch.cat([self.token_ids[device_kept], upload(device, token_ids)])
        self.values = torch.cat([self.values[device_kept], upload(device, values)])

    def _close_gaps(self) -> NDArray[np.int64]:
        """Move `starts` together, and return the old place of each bias that is still in use."""
        new_starts = self.counts.cumsum() - self.counts
        moves = (self.starts - new_starts).repeat(self.counts)
        self.starts[:] = new_starts
        return np.arange(len(moves)) + moves
