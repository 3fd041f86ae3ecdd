"""Three ways for the parts of a launch to divide its items of work."""

from lora_kernels.cpu.runtime.jit import Part, routine
from lora_kernels.cpu.simd.memory import Pointer, fetch_and_increment

LINE_WORDS = 8
"""A launch has a counter for each two parts, and they lie a cache line apart."""


@routine
def share(part: Part, num_items: int) -> range:
    """Return this part's fixed share of items that all cost the same."""
    start = num_items * part.number // part.num_parts
    end = num_items * (part.number + 1) // part.num_parts
    return range(start, end)


@routine
def claim(part: Part) -> int:
    """Take the next item that no part has taken. This suits items whose costs differ."""
    return fetch_and_increment(part.counters)


@routine
def walk(part: Part, num_items: int) -> tuple[range, Pointer]:
    """Return a range of items that this part shares with one other, and their common counter.

    The two walk towards each other, so each knows its next item and a slow one does less. Take an
    item only while `fetch_and_increment` of the counter is below the range's length.
    """
    pair, is_second = divmod(part.number, 2)
    start = num_items * 2 * pair // part.num_parts
    end = num_items * min(2 * pair + 2, part.num_parts) // part.num_parts
    items = range(end - 1, start - 1, -1) if is_second else range(start, end)
    return items, part.counters + pair * LINE_WORDS
