"""Decides where adapters live and which replica gets a request.

Everything here is pure: no I/O, no clock, no torch and no Ray.
"""
