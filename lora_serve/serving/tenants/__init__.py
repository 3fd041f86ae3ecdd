"""Who a request comes from, which names it may use, and how much of an ingress it may hold."""
