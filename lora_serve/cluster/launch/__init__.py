"""`lora-serve serve`: starting a cluster, and leaving nothing behind."""
