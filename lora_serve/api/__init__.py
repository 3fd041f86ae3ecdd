"""HTTP to `Request` and back. Imports neither torch nor Ray."""
