"""`check`, `adapters`, `keys` and `bench`, and the reading of vLLM's flags for `serve`."""
