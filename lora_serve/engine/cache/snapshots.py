"""Where in a prompt the recurrent state is kept for later requests.

A prefix is reusable only where a *snapshot* of the state was kept. Each costs as much memory as
thousands of tokens of KV, and one more step, since a chunk has to end there. So a prompt gets at
most two: one where it parts from an earlier prompt, and one near its end, for the chat's next turn.
"""

from lora_serve.engine.cache.spec import BLOCK_SIZE

END_MARGIN = 32
"""A prompt's last tokens get no snapshot. Templates write them differently in the next turn."""
MIN_JUNCTION_GAIN = 64
"""The fewest tokens that a snapshot must save where two prompts are known to agree."""
MIN_END_GAIN = 256
"""The same near a prompt's end, where nobody may ever come back."""
END_GAIN_SHARE = 16
"""In a prompt longer than that, it is enough to save one token in this many."""


def choose_snapshot_positions(
    num_prompt_tokens: int, num_cached_tokens: int, num_kv_hit_tokens: int
) -> list[int]:
    """Return after how many tokens a sequence should keep its state, in ascending order.

    It starts after `num_cached_tokens`. KV alone would have let it start after `num_kv_hit_tokens`.
    """
    end = (num_prompt_tokens - END_MARGIN) // BLOCK_SIZE * BLOCK_SIZE
    junction = min(num_kv_hit_tokens, end)

    positions = []
    latest = num_cached_tokens
    if junction - latest >= MIN_JUNCTION_GAIN:
        positions.append(junction)
        latest = junction
    if end >= MIN_END_GAIN and end - latest >= min(MIN_END_GAIN, end / END_GAIN_SHARE):
        positions.append(end)
    return positions
