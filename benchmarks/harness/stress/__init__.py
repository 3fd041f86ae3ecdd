"""The hard requests that limits.py sends, and the parts of soak.py."""
