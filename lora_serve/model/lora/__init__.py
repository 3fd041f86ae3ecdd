"""Adapters as the layers see them."""
