"""Grammars: which tokens a sequence may sample next."""
