# Two replicas of a small model with the example adapters. From the repository root:
#   serve run deploy/local.yaml
http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: lora-serve
    import_path: lora_serve.cluster:build_app
    args:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      adapter_dir: examples/adapters
      replicas: 2
      # Anyone who can reach the port may load and unload adapters, so keep the host on loopback.
      keyless_admin: true
