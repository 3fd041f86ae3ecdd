"""A replica's end of its requests. `replica_client.py` is the other end."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from lora_serve.cluster.background import in_background, repeat
from lora_serve.cluster.transport.connection import Address, Connection, listen
from lora_serve.cluster.transport.messages import (
    HEARTBEAT_SECONDS,
    Crash,
    Heartbeat,
    OpenStream,
    Outputs,
    Refusal,
)
from lora_serve.engine.engine import Engine
from lora_serve.engine.request import Output, Request
from lora_serve.tenancy import SharedLimit


class _Call(NamedTuple):
    """The Serve call of a request that is in the engine."""

    stream_id: str
    number: int
    ended: asyncio.Event


class ReplicaServer:
    """Gives requests to an engine, and sends their outputs to the ingresses that they came from.

    A request is one Serve call, which Serve counts for autoscaling and draining. Its outputs go
    back on a stream that all requests of an ingress share, as one message for each step.
    """

    def __init__(self, engine: Engine, max_num_requests: int) -> None:
        self._engine = engine
        self._limit = SharedLimit(max_num_requests)
        self._streams: dict[str, Connection] = {}
        self._calls: dict[str, _Call] = {}
        """By the request's id."""
        self._aborting: set[str] = set()
        """Requests that were aborted, but for which the engine may still have an output."""

    async def start(self, host: str, model_id: str) -> Address:
        """Listen for the ingresses' streams, and return where they can connect."""
        self._listener, address = await listen(host, model_id, OpenStream, self._hold_stream)
        in_background(repeat(self._send_heartbeats, HEARTBEAT_SECONDS))
        in_background(repeat(self._confirm_aborts, HEARTBEAT_SECONDS))
        return address

    async def generate(self, stream_id: str, call_number: int, request: Request) -> Refusal | None:
        """Run a request, and return when it has ended. Cancelling this aborts it."""
        if stream_id not in self._streams:
            return Refusal.WRONG_REPLICA
        if request.id in self._calls or request.id in self._aborting:
            return Refusal.STILL_RUNNING
        if not self._limit.has_room(request.share):
            return Refusal.FULL

        call = _Call(stream_id, call_number, asyncio.Event())
        self._calls[request.id] = call
        self._engine.add_requests(request)
        try:
            with self._limit.holding(request.share):
                await call.ended.wait()
        finally:
            del self._calls[request.id]
            if not call.ended.is_set() or stream_id not in self._streams:
                self._engine.abort_request(request.id)
                self._aborting.add(request.id)
        return None

    def deliver(self, outputs: list[Output]) -> None:
        """Send the outputs of one step. Call this on the event loop."""
        by_stream: defaultdict[str, list[tuple[int, Output]]] = defaultdict(list)
        for output in outputs:
            call = self._calls.get(output.request_id)
            if call is None:
                continue
            has_ingress = call.stream_id in self._streams
            if has_ingress:
                by_stream[call.stream_id].append((call.number, output))
            if output.is_last or not has_ingress:
                call.ended.set()
        for stream_id, by_call in by_stream.items():
            self._streams[stream_id].send(Outputs(by_call))

    async def report_crash(self, request_ids_in_step: Iterable[str]) -> None:
        """Tell each ingress which of its requests were in the step that failed, and hang up."""
        calls = list(filter(None, map(self._calls.get, request_ids_in_step)))
        streams = dict(self._streams)
        for stream_id, stream in streams.items():
            stream.send(Crash([call.number for call in calls if call.stream_id == stream_id]))
            stream.close()
        for stream in streams.values():
            await stream.wait_closed()

    async def _hold_stream(self, connection: Connection) -> None:
        """Keep an ingress's stream open for its requests, until the ingress leaves."""
        opening: OpenStream = await connection.receive()
        self._streams[opening.stream_id] = connection
        try:
            connection.send(Heartbeat())
            await connection.receive()  # nothing more is sent, so this fails when it leaves
        finally:
            del self._streams[opening.stream_id]

    async def _send_heartbeats(self) -> None:
        for stream in self._streams.values():
            stream.send(Heartbeat())

    async def _confirm_aborts(self) -> None:
        """Free the ids of aborted requests, once no output of theirs can be taken for a retry's."""
        if aborted := set(self._aborting):
            # The engine answers after the aborts, and so after their requests' last outputs.
            await asyncio.wrap_future(self._engine.snapshot())
            self._aborting -= aborted
