"""Keeping long work off the event loop, which all of an ingress's requests share."""

from collections.abc import Callable
from typing import TypeVar

from lora_serve.tenancy import to_thread

T = TypeVar("T")

MAX_INLINE_ITEMS = 4096
"""About how many tokens, names or bytes are quicker to handle than to hand to a thread."""


async def off_loop_if(is_large: bool, work: Callable[[], T]) -> T:
    """Do `work` on a thread if it is large. Small work costs less than the handover would."""
    return await to_thread(work) if is_large else work()
