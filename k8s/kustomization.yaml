# kubectl apply -k k8s
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - storage.yaml
  - rayservice.yaml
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
