"""Attention over the paged KV cache: storing KV, planning the work, attending, and merging."""
