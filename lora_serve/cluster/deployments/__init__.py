"""The Serve deployments: ingress, replica and controller."""
