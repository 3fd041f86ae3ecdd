"""How ingresses, replicas and the controller talk to each other.

A request, and each admin operation, is a call through Ray (`peer.py`). Outputs and table polls are
too frequent for that, and travel as typed messages over TCP (`connection.py`, `messages.py`).
"""
