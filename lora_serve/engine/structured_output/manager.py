"""Keeps each constrained sequence supplied with its grammar's masks."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from lora_serve.engine.background import BackgroundTasks
from lora_serve.engine.request import Output, Request
from lora_serve.engine.sequence import Sequence
from lora_serve.engine.structured_output.matcher import GrammarMatcher

MatcherFactory = Callable[[Request], GrammarMatcher]


@dataclass(slots=True)
class _ConstrainedSeq:
    seq: Sequence
    matcher: GrammarMatcher
    mask_task: Future[None] | None = None


class StructuredOutputManager:
    """Computes masks in the background. A sequence whose mask is late misses steps, alone."""

    def __init__(
        self,
        make_matcher: MatcherFactory,
        background: BackgroundTasks,
        on_failure: Callable[[Sequence, Exception], None],
    ) -> None:
        self._make_matcher = make_matcher
        self._background = background
        self._on_failure = on_failure
        self._seqs: dict[str, _ConstrainedSeq] = {}

    def add(self, seq: Sequence) -> None:
        """Start a sequence's matcher, and bring it up to what the client already has."""
        request = seq.request
        constrained = _ConstrainedSeq(seq, self._make_matcher(request))
        self._seqs[request.id] = constrained
        self._request_masks(constrained, list(request.output_token_ids))

    def advance(self, outputs: list[Output]) -> None:
        """Feed a step's new tokens to the matchers, and ask for the next masks."""
        if not self._seqs:
            return
        for output in outputs:
            if output.is_last:
                self.remove(output.request_id)
            elif constrained := self._seqs.get(output.request_id):
                self._request_masks(constrained, [token.id for token in output.tokens])

    def remove(self, request_id: str) -> None:
        constrained = self._seqs.pop(request_id, None)
        if constrained and constrained.mask_task:
            constrained.mask_task.cancel()

    def _request_masks(self, constrained: _ConstrainedSeq, new_token_ids: list[int]) -> None:
        seq = constrained.seq
        seq.grammar_masks = None
        constrained.mask_task = self._background.run_mask(
            hash(seq.request.params.grammar),
            partial(constrained.matcher.masks, new_token_ids, seq.draft_token_ids),
            then=partial(self._on_masks, constrained),
        )

    def _on_masks(self, constrained: _ConstrainedSeq, outcome: list[bytes] | Exception) -> None:
        seq = constrained.seq
        if self._seqs.get(seq.request.id) is not constrained:  # It has ended meanwhile.
            return
        if isinstance(outcome, Exception):
            self._on_failure(seq, outcome)
            return
        seq.grammar_masks = outcome
        num_allowed_drafts = len(outcome) - 1
        seq.draft_token_ids = seq.draft_token_ids[:num_allowed_drafts]
