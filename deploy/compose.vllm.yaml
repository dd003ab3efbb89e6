# docker compose -f deploy/compose.yaml -f deploy/compose.vllm.yaml up --build --wait
# vLLM servers take the workers' place. CONTEXT_FLAGS and GENERATION_FLAGS add flags, like --tensor-parallel-size=2.

x-server: &server
  image: disagg:0.1.0-vllm
  shm_size: 1g
  entrypoint:
    - sh
    - -c
    - |
      export VLLM_API_KEY="$$(cat /secrets/cluster/worker-key)"
      exec vllm serve "$$DISAGG_MODEL" --host=0.0.0.0 --port=9000 --shutdown-timeout=60 \
        --enable-prompt-tokens-details $$DEVICE_FLAGS \
        --kv-transfer-config='{"kv_connector": "DisaggConnector", "kv_connector_module_path": "disagg.connectors.vllm",
          "kv_role": "'"$$KV_ROLE"'", "kv_connector_extra_config": {"host": "'"$$0"'"}}' "$$@"
  healthcheck:
    test: [CMD, python, -c, "import http.client as h, sys; c = h.HTTPConnection('127.0.0.1', 9000); c.request('GET', '/health'); sys.exit(c.getresponse().status != 200)"]

# The shell splits these at spaces, so the JSON has none.
x-cpu-flags: &cpu-flags >-
  --dtype=float32 --compilation-config={"mode":1,"backend":"eager"}
  --kv-cache-memory-bytes=1G --gpu-memory-utilization=0.1

services:
  context:
    <<: *server
    build: {context: .., dockerfile: deploy/Dockerfile, args: {VARIANT: vllm}}
    command: context ${CONTEXT_FLAGS:-}
    environment: {KV_ROLE: kv_producer, DEVICE_FLAGS: *cpu-flags}

  generation:
    <<: *server
    command: generation ${GENERATION_FLAGS:-}
    environment: {KV_ROLE: kv_consumer, DEVICE_FLAGS: *cpu-flags}

  router:
    environment:
      DISAGG_ENGINE: vllm
      DISAGG_WORKER_KEY_FILE: /secrets/cluster/worker-key

  prometheus:
    volumes: ["./monitoring/vllm-targets.yaml:/etc/prometheus/vllm-targets.yaml:ro"]
