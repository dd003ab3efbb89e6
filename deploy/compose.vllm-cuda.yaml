# docker compose -f deploy/compose.yaml -f deploy/compose.vllm-cuda.yaml up --build --wait
# vLLM servers on GPUs take the workers' place. Both start at GPU 0, and each takes GPU_SHARE of its GPUs' memory.
# CONTEXT_FLAGS and GENERATION_FLAGS add flags. For a GPU each: GENERATION_FLAGS=--device-ids=1 GPU_SHARE=0.9

x-image: &image
  image: disagg:0.1.0-vllm-cuda

x-server: &server
  <<: *image
  environment:
    DEVICE_FLAGS: --gpu-memory-utilization=${GPU_SHARE:-0.45}
  # The direct route maps the other server's cache, so both see every GPU and share these two namespaces.
  pid: service:namespaces
  ipc: service:namespaces
  ulimits: {memlock: -1}
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

services:
  secrets:
    <<: *image
    build: {args: {VARIANT: vllm-cuda}}

  namespaces:
    <<: *image
    extends: {file: compose.gpu.yaml, service: namespaces}

  context:
    <<: *server
    extends: {file: compose.vllm.yaml, service: context}
    build: !reset null
    shm_size: !reset null
    depends_on:
      namespaces: {condition: service_started}

  generation:
    <<: *server
    extends: {file: compose.vllm.yaml, service: generation}
    shm_size: !reset null
    depends_on:
      namespaces: {condition: service_started}
      # vLLM sizes its cache by how a GPU's free memory changes as it starts, so the two must not start together.
      context: {condition: service_healthy}

  router:
    <<: *image
    extends: {file: compose.vllm.yaml, service: router}

  prometheus:
    extends: {file: compose.vllm.yaml, service: prometheus}
