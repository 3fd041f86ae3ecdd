"""The servers and libraries that are measured, and the control of their processes."""
