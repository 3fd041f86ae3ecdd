"""The commands other than `serve`: `check`, `adapters` and `bench`."""
