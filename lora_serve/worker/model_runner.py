"""One step on one shard: plan in, tokens out."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from lora_kernels.interface import Recording
from lora_kernels.pool import Pool
from lora_serve.checkpoint.spec import Role, Site
from lora_serve.engine.plan import InvalidPlanError, StepPlan, StepResult
from lora_serve.model.decoder import Decoder
from lora_serve.model.forward_batch import LoadedAdapter, LoRABatch, sequences_of, upload
from lora_serve.model.layers.embedding import Embedding, LMHead
from lora_serve.model.layers.linear import BuildContext
from lora_serve.worker import medusa
from lora_serve.worker.graphs import Capture, DecodeGraphs
from lora_serve.worker.sampler import SamplingMetadata, sample
from lora_serve.worker.seq_slots import SeqSlots


class ModelRunner:
    """Holds the weights, and between steps only the sequences' slots."""

    def __init__(self, parts: BuildContext, max_length: int) -> None:
        self.backend = parts.backend
        self._vocab_size = parts.shard.spec.vocab_size
        self._embedding = Embedding(parts, Role.EMBEDDING)
        has_positions = Site(Role.POSITIONS) in parts.shard.site_indices
        self._positions = Embedding(parts, Role.POSITIONS) if has_positions else None
        self.decoder = Decoder(parts, max_length)
        self.capture: Capture | None = None
        if isinstance(parts.backend, Recording) and self.decoder.is_only_kernels:
            self.capture = parts.backend.capture
        self.graphs: DecodeGraphs | None = None
        self._head = LMHead(parts)
        self._slots = SeqSlots()

    @torch.inference_mode()
    def run(self, plan: StepPlan, installed: list[LoadedAdapter], pool: Pool) -> Tensor | None:
        """Everything that `read_result` needs, in one tensor that is still on the device."""
        vocab_sizes = np.array(
            [*(adapter.contents.vocab_size for adapter in installed), self._vocab_size]
        )
        if (
            plan.input_ids.min() < 0
            or (plan.input_ids >= vocab_sizes[plan.token_lora_indices]).any()
        ):
            raise InvalidPlanError("the step plan has a token outside its row's vocabulary")

        rows = LoRABatch(plan.token_lora_indices, installed, pool, self.backend)
        x = self._embedding(plan.input_ids, rows)
        if self._positions:
            x += self._positions(plan.positions, rows)
        hidden = self._run_layers(x, plan, rows)
        adjustments = self._slots.advance(plan)
        if not len(plan.logits_indices):
            return None

        if len(plan.logits_indices) < len(plan.input_ids):
            hidden = hidden[upload(hidden.device, plan.logits_indices)[0]]
            rows = LoRABatch(
                plan.token_lora_indices[plan.logits_indices], installed, pool, self.backend
            )
        draws = SamplingMetadata(
            plan.sampling,
            plan.positions[plan.logits_indices],
            plan.target_token_ids,
            adjustments,
            plan.grammar_masks,
        )
        picks = self._sample(
            draws, _top_count(plan), self._head(hidden, rows), vocab_sizes[rows.entries]
        )
        if not plan.drafters:
            return picks
        drafts = medusa.draft(plan, hidden, picks[:, 0], rows, self._head, self.backend)
        return torch.cat([picks.flatten(), drafts.flatten()])

    def _run_layers(self, x: Tensor, plan: StepPlan, rows: LoRABatch) -> Tensor:
        if self.graphs and self.graphs.holds(plan, rows):
            return self.graphs(x, plan, rows)
        layers = partial(self.decoder, x, sequences_of(plan, rows.pool, x.device), rows.adapters)
        # Even a recording that is played once pays: the kernels then never wait for the interpreter.
        return self.capture(layers)() if self.capture else layers()

    def _sample(
        self, draws: SamplingMetadata, top: int, logits: Tensor, vocab_sizes: np.ndarray
    ) -> Tensor:
        if (vocab_sizes == logits.shape[1]).all():
            return sample(logits, draws, top, self.backend)
        picks = logits.new_empty((len(logits), _pick_width(top)), dtype=torch.float64)
        for size in np.unique(vocab_sizes):
            (rows,) = upload(logits.device, own := np.flatnonzero(vocab_sizes == size))
            picks[rows] = sample(logits[rows, :size], draws.select(own), top, self.backend)
        return picks


def read_result(plan: StepPlan, packed: Tensor | None) -> StepResult:
    """The step's one transfer to the host."""
    if packed is None:
        return StepResult([], [], [], [], [])
    top, values = _top_count(plan), packed.cpu().numpy().ravel()
    end = len(plan.logits_indices) * _pick_width(top)
    picks, guesses = values[:end].reshape(len(plan.logits_indices), -1), values[end:]
    tokens = picks[:, 0].astype(int).tolist()
    padded = guesses.astype(int).reshape(len(plan.drafters), -1).tolist() if plan.drafters else []
    drafts = [[token for token in row if token >= 0] for row in padded]
    if top < 0:
        return StepResult(tokens, [], [], [], drafts)
    top_tokens, top_logprobs = picks[:, 2 : 2 + top].astype(int), picks[:, 2 + top :]
    return StepResult(
        tokens, picks[:, 1].tolist(), top_tokens.tolist(), top_logprobs.tolist(), drafts
    )


def _top_count(plan: StepPlan) -> int:
    return int(plan.sampling["num_logprobs"].max())


def _pick_width(top: int) -> int:
    return 1 if top < 0 else 2 + 2 * top
