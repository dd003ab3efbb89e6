# separate: each role has its own pods, and scales alone behind shared routers.
# paired: each pod runs both roles and a router in one container, so that they share GPUs and take the direct route.
mode: separate
# With vllm the workers are vLLM servers, on GPUs or the CPU, and their `settings` are vLLM's flags. See docs/vllm.md.
engine: disagg

image:
  # Required. No image is published: build deploy/Dockerfile and push it to a registry of yours.
  repository: ""
  # By default the chart's version with -cuda if anything has GPUs, and with -cpu otherwise.
  # A router of vLLM servers on GPUs has their image by default.
  tag: ""
  # Of vLLM servers. By default the chart's version with -vllm-cuda if they have GPUs, and with -vllm otherwise.
  vllmTag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

model:
  # A Hugging Face id, or a folder under /models.
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  servedName: ""
  # Any volume source. It is mounted at /models in every pod, and holds the Hugging Face cache. By default an emptyDir.
  volume: {}
  # A Secret of yours that holds a Hugging Face token.
  tokenSecret: {name: "", key: token}

# Each `settings` takes further flags of its command, like {max-batch-size: 64, reuse: false}.
# Each section also takes env, nodeSelector, tolerations, affinity and podAnnotations.
context:
  replicas: 1
  layout: tp=1
  # Above 1, each worker is a LeaderWorkerSet group of that many pods. It must divide the layout's ranks.
  hosts: 1
  # For each pod.
  gpus: 0
  settings: {}
  resources: {}

generation:
  replicas: 1
  layout: tp=1
  hosts: 1
  gpus: 0
  settings: {}
  resources: {}

router:
  replicas: 1
  settings: {}
  resources: {}

# In paired mode only the layouts come from the three sections above.
paired:
  replicas: 1
  gpus: 0
  settings: {}
  resources: {}

gpuResource: nvidia.com/gpu
# What a device plugin offers, like rdma/rdma_shared_device_a. The image then needs a UCX with verbs.
rdma: {resource: "", count: 1}
# tcp, rdma, shm or cuda_ipc: workers refuse any slower link.
requireTransport: ""
sharedMemory: 1Gi

# A Secret of yours with the keys `cluster`, `api-key` and for vLLM `worker-key`. By default one is made, and kept.
existingSecret: ""

# Set it where pods' first addresses are IPv6.
ipv6: false
service: {type: ClusterIP, port: 8000}

startupSeconds: 3600
drainSeconds: 60
# A new worker needs its own GPUs while the old one runs. With none to spare, use maxSurge 0 and maxUnavailable 1.
rollout: {maxSurge: 1, maxUnavailable: 0}
disruptionBudget: {enabled: true, maxUnavailable: 1}

networkPolicy:
  enabled: true
  # Who may call the router, as NetworkPolicy peers. By default anyone, with the API key.
  clients: []
  # Prometheus's pods, as NetworkPolicy peers. They may reach the router, and the API port of vLLM servers.
  # Some paths on that port run the model with no key, so name only pods that you trust.
  scrapers: []

serviceMonitor:
  # It scrapes the router.
  enabled: false
  # It scrapes the vLLM servers too, which needs networkPolicy.scrapers.
  vllm: false
  labels: {}
