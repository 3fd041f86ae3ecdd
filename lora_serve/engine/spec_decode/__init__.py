"""Speculative decoding: guesses at a sequence's next tokens, which one step checks together.

The model samples a token after each draft, exactly as it would have without drafts, and a draft is
kept only if it equals the token sampled before it. So drafts change no output, sampled or greedy.
"""
