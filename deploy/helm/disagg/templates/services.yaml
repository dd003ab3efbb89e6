{{- $name := include "disagg.name" . }}
{{- $front := include "disagg.labels" (list . (include "disagg.front" .)) }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $front | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  ports: [{name: http, port: {{ .Values.service.port }}, targetPort: http}]
  selector: {{- $front | nindent 4 }}
{{- range $role := eq .Values.mode "paired" | ternary list (list "context" "generation") }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-{{ $role }}
  labels: {{- include "disagg.labels" (list $ $role) | nindent 4 }}
spec:
  clusterIP: None
  ports: [{name: worker, port: 9000}]
  selector: {{- include "disagg.labels" (list $ $role) | nindent 4 }}
    {{- if gt (int (get $.Values $role).hosts) 1 }}
    leaderworkerset.sigs.k8s.io/worker-index: "0"
    {{- end }}
{{- end }}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels: {{ merge (fromYaml $front) .Values.serviceMonitor.labels | toJson }}
spec:
  selector:
    matchLabels: {{- $front | nindent 6 }}
  endpoints:
  - port: http
    path: /metrics
    authorization: {credentials: {name: {{ include "disagg.secret" . | toJson }}, key: api-key}}
{{- end }}
{{- if .Values.serviceMonitor.vllm }}
{{- $labels := include "disagg.labels" (list . "") }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}-vllm
  labels: {{ merge (fromYaml $labels) .Values.serviceMonitor.labels | toJson }}
spec:
  selector:
    matchLabels: {{- $labels | nindent 6 }}
    matchExpressions: [{key: app.kubernetes.io/component, operator: In, values: [context, generation]}]
  endpoints:
  - port: worker
    path: /metrics
    relabelings: [{sourceLabels: [__meta_kubernetes_service_label_app_kubernetes_io_component], targetLabel: role}]
{{- end }}
