"""Hypothesis's settings and texts for these tests."""

from hypothesis import settings
from hypothesis import strategies as st

quick = settings(derandomize=True, max_examples=100, deadline=None, database=None)
fragments = st.sampled_from(
    [" ", "  ", "the", " the", "日本", "🙂", "é", "\n", "\ufffd", "<s>", "<added é>", "."]
)
texts = st.lists(fragments | st.text(max_size=3), max_size=12).map("".join)
