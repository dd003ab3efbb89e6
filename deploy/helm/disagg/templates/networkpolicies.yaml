{{- if .Values.networkPolicy.enabled }}
{{- $name := include "disagg.name" . }}
{{- $labels := include "disagg.labels" (list . "") }}
{{- $scrapers := .Values.networkPolicy.scrapers | default list }}
# UCX, gloo, NCCL and torchrun's store authenticate nobody, so only this release's pods may reach a worker.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-workers
  labels: {{- $labels | nindent 4 }}
spec:
  podSelector: &workers
    matchLabels: {{- $labels | nindent 6 }}
    matchExpressions: [{key: app.kubernetes.io/component, operator: In, values: [context, generation]}]
  policyTypes: [Ingress]
  ingress:
  - from: [{podSelector: *workers}]
  - from:
    - podSelector:
        matchLabels: {{- include "disagg.labels" (list . "router") | nindent 10 }}
    ports: [{port: 9000}]
  {{- if and $scrapers (eq .Values.engine "vllm") }}
  # vLLM has its metrics on its API's port, and its key guards only some of the paths there.
  - from: {{ toJson $scrapers }}
    ports: [{port: 9000}]
  {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "disagg.labels" (list . (include "disagg.front" .)) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
  - ports: [{port: 8000}]
    {{- with .Values.networkPolicy.clients }}
    from: {{ concat . $scrapers | toJson }}
    {{- end }}
{{- end }}
