# One replica on one GPU of 24 GB or more; docs/gpu.md says what else the machine needs. From the repository root:
#   mkdir -p adapters
#   LORA_SERVE_ADMIN_KEY=... serve run deploy/gpu.yaml
# Set LORA_SERVE_API_KEY too before you open the host to other machines.
http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: lora-serve
    import_path: lora_serve.cluster:build_app
    args:
      model: Qwen/Qwen2.5-7B-Instruct
      kernel_backend: triton
      max_model_len: 8192
      adapter_dir: adapters
      state_dir: state
