"""Linears on quantised weights: their layout, their dequantisation, and the product."""
