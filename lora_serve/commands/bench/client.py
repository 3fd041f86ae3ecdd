"""Sends calls to an OpenAI-compatible server and times what comes back.

It uses aiohttp, where the admin client uses httpx: a load generator may share its cores with the
server, and aiohttp takes about a third of the CPU time for each streamed chunk.
"""

import asyncio
import time
from collections.abc import Sequence
from typing import Self

import aiohttp

from lora_serve.commands.bench.stream import MALFORMED, Read, Recording, Reply
from lora_serve.commands.bench.workloads import Call
from lora_serve.errors import UnavailableError

TIMED_OUT = "timed out"


class Client:
    """Streams completions from one server, inside `async with`. `url` may end in /v1 or not."""

    def __init__(self, url: str, api_key: str | None = None, timeout: float = 600) -> None:
        self._api = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._timeout = timeout

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            # Servers close idle connections at their own pace, so a reused one could fail.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            headers=self._headers,
            timeout=aiohttp.ClientTimeout(total=None),
        )
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._session.close()

    async def adapters(self) -> list[str]:
        """List the models that have a parent, or every model if none has."""
        try:
            async with (
                asyncio.timeout(self._timeout),
                self._session.get(f"{self._api}/models") as response,
            ):
                response.raise_for_status()
                models = (await response.json())["data"]
            adapters = [model for model in models if model.get("parent")]
            return [model["id"] for model in adapters or models]
        except (aiohttp.ClientError, TimeoutError, *MALFORMED) as error:
            raise UnavailableError(
                f"cannot list the models at {self._api}: {_describe(error)}"
            ) from error

    async def run(self, calls: Sequence[Call], concurrency: int | None = None) -> list[Reply]:
        """Send each call when it is due, with at most `concurrency` in flight."""
        in_flight = asyncio.Semaphore(concurrency or len(calls))

        async def send(call: Call) -> Recording:
            await asyncio.sleep(call.at)
            async with in_flight:
                return await self.record(call)

        recordings = await asyncio.gather(*map(send, calls))
        return [recording.parse() for recording in recordings]

    async def record(self, call: Call, timeout: float | None = None) -> Recording:
        """Stream one completion. After `timeout` seconds, hang up and keep what has come."""
        reads: list[Read] = []
        sent = time.perf_counter()
        try:
            async with asyncio.timeout(timeout or self._timeout):
                failure = await self._stream(call, reads)
        except (aiohttp.ClientError, TimeoutError) as error:
            failure = _describe(error)
        return Recording(call, sent, time.perf_counter(), reads, failure)

    async def _stream(self, call: Call, reads: list[Read]) -> str | None:
        """Send the call and append what arrives to `reads`. Return the refusal, if it is one."""
        body = {
            "model": call.model,
            "prompt": call.prompt,
            "max_tokens": call.max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
            **call.extra,
        }
        async with self._session.post(f"{self._api}/completions", json=body) as response:
            if response.status != 200:
                text = await response.text(errors="replace")
                return f"HTTP {response.status}: {text[:300]}"
            async for data in response.content.iter_any():
                reads.append((time.perf_counter(), data))
        return None


def _describe(error: Exception) -> str:
    return TIMED_OUT if isinstance(error, TimeoutError) else f"{type(error).__name__}: {error}"
