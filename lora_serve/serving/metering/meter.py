"""Counts a choice's tokens and times its phases, for the metrics and for the log alike."""

import time

from lora_serve.engine.request import Output, Timing
from lora_serve.serving.choice import Choice, Delta
from lora_serve.serving.inputs import RequestInfo
from lora_serve.serving.metering.record import Phases
from lora_serve.serving.metering.request_metrics import RequestMetrics


class ChoiceMeter:
    """Follows one choice from when it is sent. `prepared_at` is when its request was admitted."""

    def __init__(
        self,
        choice: Choice,
        label: str,
        info: RequestInfo,
        metrics: RequestMetrics,
        prepared_at: float,
    ) -> None:
        self._choice = choice
        self._record = info.record
        self._tenant = info.tenant.name
        self._metrics = metrics
        self._model = metrics.count_request(label, self._tenant)
        self._prepared_at = prepared_at
        self._first_output_at: float | None = None
        self._timing = Timing(load_seconds=0.0, prefill_seconds=0.0)

    def observe(self, output: Output, delta: Delta) -> None:
        """Count one of the engine's outputs, and the delta that it became."""
        if output.replica and output.replica not in self._record.replicas:
            self._record.replicas.append(output.replica)
        if delta.is_first:
            self._count_start(output)
        num_tokens = len(delta.tokens)
        self._model.num_generated_tokens += num_tokens
        self._metrics.tenant_output_tokens[self._tenant] += num_tokens
        self._record.num_output_tokens += num_tokens
        if delta.finish:
            self._count_finish()

    def close(self) -> None:
        """Note where the time went, however the choice has ended."""
        record = self._record
        now = time.monotonic()
        first_output_at = self._first_output_at or now
        load_seconds, prefill_seconds = self._timing
        record.phases = Phases(
            prepare=self._prepared_at - record.received_at - record.resolve_seconds,
            adapter=record.resolve_seconds + load_seconds,
            queue=max(first_output_at - self._prepared_at - load_seconds - prefill_seconds, 0.0),
            prefill=prefill_seconds,
            decode=now - first_output_at,
        )

    def _count_start(self, output: Output) -> None:
        self._first_output_at = time.monotonic()
        self._timing = output.timing or self._timing
        self._model.first_token.observe(self._first_output_at - self._record.received_at)

        request = self._choice.request
        num_prompt_tokens = len(request.prompt_token_ids)
        self._model.num_prompt_tokens += num_prompt_tokens
        self._model.num_cached_tokens += output.num_cached_tokens
        if request.choice == 0:
            self._metrics.tenant_prompt_tokens[self._tenant] += num_prompt_tokens
            self._record.num_prompt_tokens += num_prompt_tokens
            self._record.num_cached_tokens += output.num_cached_tokens

    def _count_finish(self) -> None:
        choice = self._choice
        assert self._first_output_at is not None
        if choice.num_output_tokens > 1:
            decode_seconds = time.monotonic() - self._first_output_at
            self._model.per_token.observe(decode_seconds / (choice.num_output_tokens - 1))
        self._metrics.drafts["accepted"] += choice.num_accepted_tokens
        self._metrics.drafts["rejected"] += choice.num_draft_tokens - choice.num_accepted_tokens
