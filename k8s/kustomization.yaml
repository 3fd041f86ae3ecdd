# kubectl apply -k k8s
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - storage.yaml
  - rayservice.yaml
  - service.yaml
  - disruption.yaml
configMapGenerator:
  - name: lora-serve-env
    options:
      # Kustomize does not know where a RayService refers to a ConfigMap, so the name must stay as it is.
      disableNameSuffixHash: true
    literals:
      - HF_HOME=/models
      # Streams go through HAProxy, not Serve's Python proxy.
      - RAY_SERVE_ENABLE_HA_PROXY=1
      - RAY_SERVE_THROUGHPUT_OPTIMIZED=1
      # After each reload, HAProxy would give the replies under way two minutes.
      - RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S=3600
      # A hung actor is killed at once, and not given the time for draining.
      - RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS=1
      # Ray would run the ingresses and the model at a lower priority than its own agents.
      - RAY_worker_niceness=0
      # Logs go to the container's output, for `kubectl logs`, and not to files in the pod.
      - RAY_LOG_TO_STDERR=1
      - RAY_BACKEND_LOG_LEVEL=warning
