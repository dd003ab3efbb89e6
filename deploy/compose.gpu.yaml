# docker compose -f deploy/compose.yaml -f deploy/compose.gpu.yaml up --build --wait
# Set POOL_SIZE for each rank. The generation worker's ranks start at GPU number GENERATION_GPU, and wrap around.

x-image: &image
  image: disagg:0.1.0-cuda

x-worker: &worker
  <<: *image
  # The direct route maps the other worker's pool, so both see every GPU and share these two namespaces.
  pid: service:namespaces
  ipc: service:namespaces
  ulimits: {memlock: -1}
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
  depends_on:
    namespaces: {condition: service_started}

services:
  secrets:
    <<: *image
    build: {args: {VARIANT: cuda}}

  # It owns the namespaces, so that either worker can restart alone.
  namespaces:
    <<: *image
    pull_policy: never
    entrypoint: [sleep, infinity]
    init: true
    ipc: shareable
    shm_size: 8g
    network_mode: none
    read_only: true
    cap_drop: [ALL]
    restart: unless-stopped

  context:
    <<: *worker
    environment:
      DISAGG_DEVICE: cuda
      # Two workers may share a GPU, so neither takes its default share.
      DISAGG_POOL_SIZE: ${POOL_SIZE:-4GiB}

  generation:
    <<: *worker
    environment:
      DISAGG_DEVICE: cuda
      DISAGG_POOL_SIZE: ${POOL_SIZE:-4GiB}
      DISAGG_FIRST_GPU: ${GENERATION_GPU:-1}

  router: *image
