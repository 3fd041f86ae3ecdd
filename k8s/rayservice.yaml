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
          # A stream outlives a GPU pod only if its ingress was elsewhere.
          - name: Ingress
            num_replicas: 2
            ray_actor_options: &front
              num_cpus: 0.1
              label_selector: {lora-serve/role: front}
            # An ingress that is replaced exits when its last reply ends, or after this long.
            graceful_shutdown_timeout_s: 3600
          - name: Controller
            ray_actor_options: *front
          - name: Replica
            # In a roll, a new replica starts on a new pod before an old one stops.
            max_surge_percent: 25
            autoscaling_config:
              # With 0, the first request after an idle spell starts a replica and waits for it.
              min_replicas: 1
              max_replicas: 4
              target_ongoing_requests: 64
              upscale_delay_s: 30
              downscale_delay_s: 900

  rayClusterConfig:
    rayVersion: 2.61.0
    enableInTreeAutoscaling: true
    autoscalerOptions:
      # Ray would choose v2 by itself, but KubeRay sets the pods up for it only if it is named.
      version: v2
      idleTimeoutSeconds: 60
    # Whoever can reach Ray's own ports without a token can run code in the pods.
    authOptions:
      mode: token

    headGroupSpec:
      # Labels both the Ray node and its pod.
      labels: {lora-serve/role: front}
      rayStartParams: {}
      template:
        spec:
          terminationGracePeriodSeconds: 120
          securityContext: &pod-security
            runAsNonRoot: true
            runAsUser: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
          initContainers:
            # Most drivers do not apply fsGroup to a ReadWriteMany volume.
            - name: own-volumes
              image: &image example.com/lora-serve:0.1.0
              command: [sh, -c, 'chown 1000 "$@" || echo "User 1000 must be able to write there."', sh]
              args: [/data/adapters, /data/state, /models]
              securityContext:
                runAsNonRoot: false
                runAsUser: 0
                capabilities: {drop: [ALL], add: [CHOWN]}
              volumeMounts: &mounts
                - {name: data, mountPath: /data/adapters, subPath: adapters}
                - {name: data, mountPath: /data/state, subPath: state}
                - {name: models, mountPath: /models}
                # The whole folder: a file that is mounted by subPath never sees a change.
                - {name: tenants, mountPath: /etc/lora-serve, readOnly: true}
          containers:
            - name: ray-head
              image: *image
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
              env:
                - &api-key
                  name: LORA_SERVE_API_KEY
                  valueFrom:
                    secretKeyRef: {name: lora-serve-keys, key: api-key}
                - &admin-key
                  name: LORA_SERVE_ADMIN_KEY
                  valueFrom:
                    secretKeyRef: {name: lora-serve-keys, key: admin-key}
                - &hf-token
                  name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: lora-serve-keys, key: hf-token, optional: true}
                # Running replies get this long. No other head starts meanwhile, so it is short.
                - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "90"}
              # The head needs the model too: the validator checks adapters against the base weights.
              volumeMounts: *mounts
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
        labels: {lora-serve/role: gpu}
        # Serve's min_replicas and max_replicas decide. KubeRay applies no later change of these.
        replicas: 1
        minReplicas: 0
        maxReplicas: 64
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 930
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
                env:
                  - *api-key
                  - *admin-key
                  - *hf-token
                  # A deleted pod serves until its replacement has loaded the model, within this time.
                  - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "900"}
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
