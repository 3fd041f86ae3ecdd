"""Does on loopback what KubeRay does with the manifests, for the soak and the tests."""
