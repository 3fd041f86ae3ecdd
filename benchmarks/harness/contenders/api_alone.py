"""The HTTP API on uvicorn, in front of a fake cluster that makes tokens as fast as it can.

It reaches replies, and a context, that no engine on a CPU reaches in the time of a benchmark. Like
the real cluster, it copies each request, and never waits for a client.
"""

import argparse
import asyncio
import itertools
import pickle
from collections.abc import AsyncGenerator
from typing import Any

import uvicorn

from lora_serve.api.app import build_api
from lora_serve.checkpoint.locate import ModelLocation
from lora_serve.cluster.launch.imports import import_transformers_without_torch, without_collection
from lora_serve.config import ServerConfig
from lora_serve.engine.admission import ModelLimits
from lora_serve.engine.request import Output, Request, Token
from lora_serve.serving.metering.request_metrics import RequestMetrics
from lora_serve.text.tokenizer import Tokenizer

CONTEXT_TOKENS = 131_072
_BATCH_SIZE = 256
_FIRST_ORDINARY_TOKEN = 300


class InstantService:
    """A `Service` that gives each running request one made-up token at every step."""

    def __init__(self, vocab_size: int) -> None:
        self.limits = ModelLimits(CONTEXT_TOKENS, vocab_size, frozenset())
        self._running: dict[str, tuple[AsyncGenerator[Output, None], asyncio.Queue[Output]]] = {}
        self._stepper: asyncio.Task[None] | None = None
        self._ids = itertools.cycle(range(_FIRST_ORDINARY_TOKEN, vocab_size - 20))

    def is_ready(self) -> bool:
        return True

    async def generate(self, request: Request) -> AsyncGenerator[Output, None]:
        queue: asyncio.Queue[Output] = asyncio.Queue()
        copy = pickle.loads(pickle.dumps(request))
        self._running[request.id] = (self._outputs(copy), queue)
        if not self._stepper or self._stepper.done():
            self._stepper = asyncio.create_task(self._step_while_busy())
        try:
            while True:
                yield await queue.get()
        finally:
            self._running.pop(request.id, None)

    async def _step_while_busy(self) -> None:
        while self._running:
            for request_id, (outputs, queue) in list(self._running.items())[:_BATCH_SIZE]:
                output = await anext(outputs)
                queue.put_nowait(output)
                if output.is_last:
                    self._running.pop(request_id, None)
            await asyncio.sleep(0)

    async def _outputs(self, request: Request) -> AsyncGenerator[Output, None]:
        params = request.params
        scored = []
        if params.prompt_logprobs is not None:
            for position, token_id in enumerate(request.prompt_token_ids[1:]):
                scored.append(_token(token_id, params.prompt_logprobs))
                if position % 1024 == 0:  # a prefill takes steps
                    await asyncio.sleep(0)
        favourite = next(
            (token_id for token_id, bias in params.logit_bias.items() if bias == 100), None
        )
        for number in range(1, max(request.max_tokens, 1) + 1):
            token = _token(next(self._ids) if favourite is None else favourite, params.logprobs)
            reason = "length" if number >= request.max_tokens else None
            yield Output(request.id, (token,), reason, tuple(scored))
            scored = []


def _token(token_id: int, num_alternatives: int | None) -> Token:
    if num_alternatives is None:
        return Token(token_id)
    logprob = -token_id / 7001
    alternatives = tuple((token_id + i, logprob - i) for i in range(num_alternatives))
    return Token(token_id, logprob, alternatives)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--host", required=True)
    parser.add_argument("--port", type=int, required=True)
    arguments = parser.parse_args()
    with without_collection():
        import_transformers_without_torch()
        base = ModelLocation.find(arguments.model)
        tokenizer = Tokenizer(base.folder(weights=False))
    service: Any = InstantService(base.spec.vocab_size)
    app = build_api(service, tokenizer, ServerConfig(model=arguments.model), RequestMetrics())
    uvicorn.run(app, host=arguments.host, port=arguments.port, log_level="warning")


if __name__ == "__main__":
    main()
