"""The scheduler: which sequences run in each step, and what a step's result does to them."""
