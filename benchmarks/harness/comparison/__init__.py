"""The parts of compare.py: its cases, their runs, the machine's ceilings and the chart."""
