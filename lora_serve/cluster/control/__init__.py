"""What the controller does, without Ray. `coordinator.py` is the way in."""
