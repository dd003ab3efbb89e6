{{- if .Values.networkPolicy.enabled }}
{{- $name := include "disagg.name" . }}
{{- $labels := include "disagg.labels" (list . "") }}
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
    from: {{ toJson . }}
    {{- end }}
{{- end }}
