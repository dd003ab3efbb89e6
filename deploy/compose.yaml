# docker compose -f deploy/compose.yaml up --build --wait
# Set MODEL, CONTEXT_LAYOUT, GENERATION_LAYOUT, PORT or HF_TOKEN to change what runs. See docs/operating.md.
name: disagg

x-disagg: &disagg
  image: disagg:0.1.0-cpu
  # It is built here, so a stranger's image of that name is never fetched.
  pull_policy: never
  read_only: true
  tmpfs: ["/tmp:exec,mode=1777"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-environment: &environment
  DISAGG_MODEL: ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
  DISAGG_SECRET_FILE: /secrets/cluster/secret
  HF_TOKEN: ${HF_TOKEN:-}

x-service: &service
  <<: *disagg
  environment: *environment
  restart: unless-stopped
  # Running requests get 60 s.
  stop_grace_period: 75s
  depends_on:
    secrets: {condition: service_completed_successfully}

x-ready: &ready
  test: [CMD, python, -c, "import http.client as h, sys; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/ready'); sys.exit(c.getresponse().status != 200)"]
  interval: 5s
  timeout: 8s
  start_period: 30m

x-worker: &worker
  <<: *service
  healthcheck: *ready
  volumes: ["models:/models", "cluster-secret:/secrets/cluster:ro"]

services:
  secrets:
    <<: *disagg
    build: {context: .., dockerfile: deploy/Dockerfile, args: {VARIANT: cpu}}
    entrypoint: [sh, -c]
    command: ["for name in cluster/secret cluster/worker-key api/key; do disagg secret new --exist-ok /secrets/$$name || exit; done"]
    network_mode: none
    volumes: ["cluster-secret:/secrets/cluster", "api-key:/secrets/api"]

  context:
    <<: *worker
    command: [worker, --role=context, "--layout=${CONTEXT_LAYOUT:-tp=1}", "--listen=0.0.0.0:9000", --probe-port=8000]

  generation:
    <<: *worker
    command: [worker, --role=generation, "--layout=${GENERATION_LAYOUT:-tp=1}", "--listen=0.0.0.0:9000", --probe-port=8000]

  router:
    <<: *service
    command:
      - router
      - --host=0.0.0.0
      - --port=8000
      - --api-key-file=/secrets/api/key
      - --context-worker=context:9000
      - --generation-worker=generation:9000
    healthcheck: *ready
    ports: ["127.0.0.1:${PORT:-8000}:8000"]
    volumes: ["models:/models", "cluster-secret:/secrets/cluster:ro", "api-key:/secrets/api:ro"]
    # It starts after the workers, and so stops before them.
    depends_on:
      context: {condition: service_started}
      generation: {condition: service_started}

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    # Only this user can read the API key. The series are kept in memory.
    user: "10001:10001"
    command: [--config.file=/etc/prometheus/prometheus.yaml, --storage.tsdb.path=/series, --storage.tsdb.retention.size=256MB]
    working_dir: /series
    tmpfs: ["/series:mode=1777"]
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./monitoring/prometheus.yaml:/etc/prometheus/prometheus.yaml:ro
      - ./monitoring/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - api-key:/secrets/api:ro
    depends_on:
      secrets: {condition: service_completed_successfully}

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    # Anyone on this host may look, and there is no administrator with a known password.
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /dashboards/disagg.json
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./monitoring/datasource.yaml:/etc/grafana/provisioning/datasources/disagg.yaml:ro
      - ./monitoring/dashboard.json:/dashboards/disagg.json:ro

volumes:
  models:
  cluster-secret:
  api-key:
