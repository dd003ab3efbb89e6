# docs/operating.md says what to do about each.
groups:
  - name: disagg
    rules:
      - alert: DisaggRouterDown
        expr: absent(disagg_running_requests)
        for: 2m
        labels: {severity: critical}
        annotations: {summary: No router is being scraped.}
      - alert: DisaggNoGenerationWorker
        expr: disagg_ready_workers{role="generation"} == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "No generation worker is ready, so requests get 503."}
      - alert: DisaggRequestsFailing
        expr: >-
          sum(rate(disagg_requests_total{outcome!~"ok|client_left|invalid_.*|unsupported_parameter|too_.*|model_not_found"}[5m]))
          > 0.01 * sum(rate(disagg_requests_total[5m]))
        for: 5m
        labels: {severity: critical}
        annotations: {summary: Over 1% of requests fail or get 429.}
      - alert: DisaggRecomputing
        expr: sum(rate(disagg_recomputes_total[5m])) > 0.05 * sum(rate(disagg_time_to_first_token_seconds_count[5m]))
        for: 5m
        labels: {severity: warning}
        annotations: {summary: Generation workers compute over 5% of the prompts themselves.}
      - alert: DisaggPairDown
        expr: disagg_pair_ready == 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.context }} cannot send a cache to {{ $labels.generation }}."}
      - alert: DisaggCacheOverTcp
        expr: sum(rate(disagg_transfer_bytes_total{transport="tcp"}[5m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: Caches are moving over TCP.}
      - alert: DisaggPoolFull
        expr: disagg_pool_bytes{kind="live"} / ignoring (kind) disagg_pool_bytes{kind="capacity"} > 0.9
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Running requests fill the pool of {{ $labels.address }}."}
      - alert: DisaggMessagesRejected
        expr: increase(disagg_rejected_messages_total[10m]) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.address }} has rejected control messages or keys."}
