"""The measurements of quantization.py."""
