"""The parts of `lora-serve adapters`, whose actions are in `admin_client.py`."""
