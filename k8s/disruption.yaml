# A RayCluster has no scale subresource, so these budgets can only use a whole minAvailable.
# They hold up `kubectl drain`, and never `kubectl delete pod`.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: lora-serve-front
spec:
  # Evicting the head restarts the whole Ray cluster, so that is left to a person.
  minAvailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {lora-serve/role: front}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: lora-serve-gpu
spec:
  # Raise this with min_replicas, to one less. The last GPU pod, too, is left to a person.
  minAvailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {lora-serve/role: gpu}
