# Clients use this Service. KubeRay's own, lora-serve-serve-svc, also lists the GPU pods,
# and a stream that enters through one is cut when that pod is lost.
apiVersion: v1
kind: Service
metadata:
  name: lora-serve
spec:
  selector:
    lora-serve/role: front
    # KubeRay sets this on the head while its proxy is healthy.
    ray.io/serve: "true"
  ports:
    - {name: serve, port: 8000}
