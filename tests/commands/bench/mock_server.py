"""A small OpenAI-compatible server on loopback, in a thread of its own."""

import asyncio
import json
import threading
from contextlib import contextmanager

from aiohttp import web


def event(payload):
    return f"data: {json.dumps(payload)}\n\n".encode()


class MockServer:
    """Streams two tokens to a chunk. Models named after a fault show that fault."""

    def __init__(self):
        self.models = [
            {"id": "base", "parent": None},
            *({"id": f"a{i}", "parent": "base"} for i in range(8)),
        ]
        self.bodies = []
        self.keys = set()
        self.in_flight = 0
        self.most_in_flight = 0
        self.url = None

    async def list_models(self, request):
        return web.json_response({"object": "list", "data": self.models})

    async def complete(self, request):
        body = await request.json()
        self.bodies.append(body)
        self.keys.add(request.headers.get("Authorization"))
        if body["model"] == "missing":
            return web.json_response({"error": {"message": "no such model"}}, status=404)
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            return await self._stream(request, body)
        finally:
            self.in_flight -= 1

    async def _stream(self, request, body):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        tokens = list(range(2 if body["model"] == "short" else body["max_tokens"]))
        for start in range(0, len(tokens), 2):
            await asyncio.sleep(0.002)
            await response.write(
                event({"choices": [{"text": "x", "token_ids": tokens[start : start + 2]}]})
            )
            if body["model"] == "stall":
                await asyncio.sleep(60)
            if body["model"] == "cut":
                request.transport.close()
                return response
        await response.write(event({"choices": [], "usage": {"completion_tokens": len(tokens)}}))
        await response.write(b"data: [DONE]\n\n")
        return response

    async def chat(self, request):
        body = await request.json()
        message = {
            "role": "assistant",
            "content": f"{body['model']} heard {body['messages'][0]['content']}",
        }
        return web.json_response(
            {"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}
        )


@contextmanager
def running():
    server = MockServer()
    app = web.Application()
    app.router.add_get("/v1/models", server.list_models)
    app.router.add_post("/v1/completions", server.complete)
    app.router.add_post("/v1/chat/completions", server.chat)
    runner = web.AppRunner(app, handler_cancellation=True)
    loop = asyncio.new_event_loop()
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    server.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield server
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.run_until_complete(runner.cleanup())
        loop.close()
