"""The hard and the bad requests that limits.py and soak.py send."""
