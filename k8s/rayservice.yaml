# One to four replicas of two GPUs each, a replica to a worker pod. docs/deployment.md has the steps.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: lora-serve
spec:
  # KubeRay would otherwise upgrade by starting a second cluster beside the first,
  # and two controllers must not write to one state folder.
  upgradeStrategy:
    type: None

  serveConfigV2: |
    http_options:
      host: 0.0.0.0
      port: 8000
    applications:
      - name: lora-serve
        import_path: lora_serve.cluster:build_app
        args:
          model: Qwen/Qwen2.5-7B-Instruct
          kernel_backend: triton
          tensor_parallel_size: 2
          max_model_len: 8192
          adapter_dir: /data/adapters
          state_dir: /data/state
          # keys_file: /etc/lora-serve/keys.yaml
        deployments:
          - name: Ingress
            num_replicas: 2
          - name: Replica
            autoscaling_config:
              min_replicas: 1
              max_replicas: 4
              target_ongoing_requests: 64
              upscale_delay_s: 30
              downscale_delay_s: 900

  rayClusterConfig:
    rayVersion: 2.61.0
    enableInTreeAutoscaling: true
    # Whoever can reach Ray's own ports without a token can run code in the pods.
    authOptions:
      mode: token

    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          securityContext: &pod-security
            runAsNonRoot: true
            runAsUser: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
          containers:
            - name: ray-head
              image: &image example.com/lora-serve:0.1.0
              resources:
                limits:
                  cpu: 4
                  memory: 16Gi
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              envFrom: &settings
                - configMapRef: {name: lora-serve-env}
              env: &keys
                - name: LORA_SERVE_API_KEY
                  valueFrom:
                    secretKeyRef: {name: lora-serve-keys, key: api-key}
                - name: LORA_SERVE_ADMIN_KEY
                  valueFrom:
                    secretKeyRef: {name: lora-serve-keys, key: admin-key}
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: lora-serve-keys, key: hf-token, optional: true}
              # The head needs the model too: the validator checks adapters against the base weights.
              volumeMounts: &mounts
                - {name: data, mountPath: /data/adapters, subPath: adapters}
                - {name: data, mountPath: /data/state, subPath: state}
                - {name: models, mountPath: /models}
                # The whole folder: a file that is mounted by subPath never sees a change.
                - {name: tenants, mountPath: /etc/lora-serve, readOnly: true}
              startupProbe: &ray-started
                httpGet: &ray-health {path: /api/healthz, port: 52365}
                periodSeconds: 5
                failureThreshold: 60
              livenessProbe: &ray-alive
                httpGet: *ray-health
                periodSeconds: 10
                timeoutSeconds: 5
                failureThreshold: 12
              # Not the app's health: KubeRay submits the app only once the head is ready.
              readinessProbe: *ray-alive
          volumes: &volumes
            - name: data
              persistentVolumeClaim: {claimName: lora-serve-data}
            - name: models
              persistentVolumeClaim: {claimName: lora-serve-models}
            - name: tenants
              secret: {secretName: lora-serve-tenants, optional: true}

    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            securityContext: *pod-security
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: *image
                resources:
                  limits:
                    cpu: 8
                    memory: 64Gi
                    # A replica's shards share a node, so keep this a multiple of tensor_parallel_size.
                    nvidia.com/gpu: 2
                ports:
                  - {name: serve, containerPort: 8000}
                envFrom: *settings
                env: *keys
                volumeMounts: *mounts
                startupProbe: *ray-started
                livenessProbe: *ray-alive
                # This pod's proxy, which fails it while draining.
                readinessProbe:
                  httpGet: {path: /-/healthz, port: serve}
                  periodSeconds: 5
                  timeoutSeconds: 2
                  failureThreshold: 2
            volumes: *volumes
