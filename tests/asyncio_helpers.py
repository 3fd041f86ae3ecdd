"""Runs tests that are coroutines."""

import asyncio
import functools

_PATIENCE_SECONDS = 120


def in_loop(test):
    """Run an async test to its end, in an event loop of its own."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), _PATIENCE_SECONDS))

    return run


async def until(condition):
    """Wait for `condition` to give something true, and return that."""
    while not (value := condition()):
        await asyncio.sleep(0.005)
    return value
