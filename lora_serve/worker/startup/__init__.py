"""What a worker does once: choose its device and types, size its pool, and warm up."""
