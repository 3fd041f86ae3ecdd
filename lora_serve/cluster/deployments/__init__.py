"""The actors: the three Serve deployments, and the controller's validator.

Each is a thin shell that connects code without Ray to its peers. For the ingress that code is here
too, with `cluster_service.py` as the way in.
"""
