"""Decides which name means which adapter, and keeps that in the state directory. It needs no Ray.

`registry.py` is the way in. Only `sources/validator.py` reads tensors, in another process.
"""
