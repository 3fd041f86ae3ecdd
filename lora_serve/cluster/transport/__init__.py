"""How ingresses, replicas and the controller talk to each other."""
