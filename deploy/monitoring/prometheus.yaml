global: {scrape_interval: 15s, evaluation_interval: 15s}
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: disagg
    authorization: {credentials_file: /secrets/api/key}
    static_configs: [{targets: ["router:8000"]}]
  # Only the compose files for vLLM mount these targets. vLLM's /metrics takes no key.
  - job_name: vllm
    file_sd_configs: [{files: [vllm-targets.yaml]}]
