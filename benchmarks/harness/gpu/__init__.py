"""The parts of gpu.py: a random model at a real one's shapes, its accuracy and its speed."""
