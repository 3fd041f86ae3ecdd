"""Running the choices of one client's request on the `Service`."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing, closing

from lora_serve.engine.request import Output, Request
from lora_serve.errors import GenerationError, OverloadedError
from lora_serve.serving import limits
from lora_serve.serving.choice import Choice, Delta
from lora_serve.serving.inputs import RequestInfo
from lora_serve.serving.metering.meter import ChoiceMeter
from lora_serve.serving.metering.request_metrics import RequestMetrics
from lora_serve.serving.model_resolver import ResolvedModel
from lora_serve.serving.service import Service
from lora_serve.serving.tenants.concurrency import Reservation
from lora_serve.serving.unsent import Backlog, WholeReply

_BYTES_PER_PAUSE = 4 << 20
_BYTES_PER_CALL = 128 << 10
"""Pickling this much takes about as long as any call to a replica does."""
_TOKENS_PER_PAUSE = 4096
_RETRY_SECONDS = 0.25

_Deliver = Callable[[Delta], None]


class Generation:
    """The admitted choices of one request. Nothing runs until `stream` or `complete` is awaited.

    Each choice travels to its replica with its own copy of the prompt, biases and grammar. So where
    those are large, only some choices run at once, and the others follow as those end.
    """

    def __init__(
        self,
        choices: Sequence[Choice],
        model: ResolvedModel,
        info: RequestInfo,
        reservation: Reservation,
        service: Service,
        metrics: RequestMetrics,
    ) -> None:
        self.choices = choices
        self.model = model
        self._info = info
        self._reservation = reservation
        self._prepared_at = time.monotonic()
        self._service = service
        self._metrics = metrics
        self._num_bytes_since_pause = 0
        self._starting = asyncio.Lock()

    async def stream(self) -> AsyncGenerator[Delta, None]:
        """Yield the deltas of all choices as they come. Closing the generator aborts the choices.

        Nothing is yielded until the choices that run at once have begun, so that a full queue can
        still refuse the whole request.
        """
        backlog = Backlog(self.choices, self._num_at_once())
        producer = asyncio.create_task(self._run_all(backlog.add))
        producer.add_done_callback(lambda _: backlog.close())
        try:
            while delta := await backlog.take():
                yield delta
            producer.result()
        finally:
            producer.cancel()
            await asyncio.gather(producer, return_exceptions=True)

    async def complete(self) -> list[Delta]:
        """Run every choice to its end, and return each one's deltas joined into one."""
        reply = WholeReply(self.choices)
        await self._run_all(reply.add)
        return reply.deltas()

    def _num_at_once(self) -> int:
        largest = max(_bytes_in_flight(choice.request) for choice in self.choices)
        num_that_fit = max(limits.MAX_BYTES_IN_FLIGHT // largest, 1)
        return min(len(self.choices), num_that_fit)

    async def _run_all(self, deliver: _Deliver) -> None:
        """Run all choices. The first failure aborts the others."""
        if len(self.choices) == 1:
            await self._run(self.choices[0], deliver, waits_for_room=False)
            return
        num_at_once = self._num_at_once()
        later_choices = iter(self.choices[num_at_once:])
        try:
            async with asyncio.TaskGroup() as tasks:
                for choice in self.choices[:num_at_once]:
                    tasks.create_task(self._run_in_turn(choice, later_choices, deliver))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _run_in_turn(
        self, first: Choice, later_choices: Iterator[Choice], deliver: _Deliver
    ) -> None:
        """Run one choice, and then those of the later ones that no other task has taken."""
        await self._pace(first)
        await self._run(first, deliver, waits_for_room=False)
        for choice in later_choices:
            await self._pace(choice)
            await self._run(choice, deliver, waits_for_room=True)

    async def _pace(self, choice: Choice) -> None:
        """Let other requests in during a burst of starts, each of which pickles on the loop."""
        async with self._starting:
            self._num_bytes_since_pause += _BYTES_PER_CALL + _bytes_in_flight(choice.request)
            if self._num_bytes_since_pause > _BYTES_PER_PAUSE:
                self._num_bytes_since_pause = 0
                await asyncio.sleep(0)

    async def _run(self, choice: Choice, deliver: _Deliver, *, waits_for_room: bool) -> None:
        """Run one choice. With `waits_for_room`, a full queue is tried again and not reported."""
        meter = ChoiceMeter(choice, self.model.label, self._info, self._metrics, self._prepared_at)
        with closing(meter):
            while True:
                try:
                    return await self._process_outputs(choice, meter, deliver)
                except OverloadedError:
                    if choice.has_begun or not waits_for_room:
                        raise
                await asyncio.sleep(_RETRY_SECONDS)

    async def _process_outputs(self, choice: Choice, meter: ChoiceMeter, deliver: _Deliver) -> None:
        """Send a choice to the service, and deliver a delta for each of its outputs."""
        async with aclosing(self._service.generate(choice.request)) as outputs:
            async for output in outputs:
                if output.prompt_logprobs and not choice.has_begun:
                    await _keep_prompt_logprobs(choice, output)
                    output = output._replace(prompt_logprobs=())  # Frees the unpacked ones.
                delta = choice.advance(output)
                meter.observe(output, delta)
                if delta.finish:
                    break  # After a stop string, closing `outputs` aborts the request.
                deliver(delta)
            else:
                raise GenerationError("the sequence ended without a reason")
        # Before the client can know, so that its next request finds the room.
        self._reservation.release(1)
        deliver(delta)


async def _keep_prompt_logprobs(choice: Choice, output: Output) -> None:
    """Pack a prompt's log-probabilities into its choice, with pauses for other requests."""
    for start in range(0, len(output.prompt_logprobs), _TOKENS_PER_PAUSE):
        choice.prompt_logprobs.extend(output.prompt_logprobs[start : start + _TOKENS_PER_PAUSE])
        await asyncio.sleep(0)


def _bytes_in_flight(request: Request) -> int:
    """Estimate what one choice costs a replica: its pickle, and the objects made from that."""
    params = request.params
    num_characters = len(params.grammar or "") + sum(map(len, params.stop))
    num_tokens = len(request.prompt_token_ids) + len(request.prediction_token_ids)
    num_listed_ids = len(params.logit_bias) + len(params.stop_token_ids)
    return 48 * num_tokens + 128 * num_listed_ids + 4 * num_characters
