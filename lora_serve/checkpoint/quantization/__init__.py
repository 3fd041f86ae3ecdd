"""Quantised weights. Each file format is one reader into `QuantizedWeight`."""
