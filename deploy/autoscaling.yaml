# Two to eight replicas of four GPUs each, on a Ray cluster that is already running:
#   serve deploy deploy/autoscaling.yaml
# Start Ray on every node with LORA_SERVE_API_KEY and LORA_SERVE_ADMIN_KEY set, and /mnt/lora-serve shared.
# k8s/kustomization.yaml has the RAY_SERVE_ variables to set as well.
# Start the head, and any other node without GPUs that should run the API, with --labels lora-serve/role=front.
# Without an API key, this serves anyone who can reach a node.
http_options:
  host: 0.0.0.0
  port: 8000

applications:
  - name: lora-serve
    import_path: lora_serve.cluster:build_app
    args:
      model: Qwen/Qwen2.5-32B-Instruct
      # Asks for GPUs even while the cluster has none, which is what makes Ray's autoscaler add them.
      kernel_backend: triton
      tensor_parallel_size: 4
      max_model_len: 16384
      adapter_dir: /mnt/lora-serve/adapters
      state_dir: /mnt/lora-serve/state
    deployments:
      # A stream outlives a GPU node only if its ingress, and the proxy that it entered by, were elsewhere.
      - name: Ingress
        num_replicas: 4
        ray_actor_options: &front
          num_cpus: 0.1
          label_selector: {lora-serve/role: front}
        graceful_shutdown_timeout_s: 3600
      - name: Controller
        ray_actor_options: *front
      - name: Replica
        # In a roll, a new replica starts on spare GPUs before an old one stops.
        max_surge_percent: 25
        autoscaling_config:
          min_replicas: 2
          max_replicas: 8
          target_ongoing_requests: 64
          upscale_delay_s: 30
          # A replica is slow to start, and takes its cached adapters with it when it goes.
          downscale_delay_s: 900
