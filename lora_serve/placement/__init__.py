"""Where adapters live and which replica gets a request. Pure: no I/O, no clock, no torch, no Ray."""
