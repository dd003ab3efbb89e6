{{- include "disagg.check" .Values }}
{{- range $component := include "disagg.components" . | splitList " " }}
{{- $own := get $.Values $component }}
{{- $name := printf "%s-%s" (include "disagg.name" $) $component }}
{{- $labels := include "disagg.labels" (list $ $component) }}
---
{{- if gt (int $own.hosts) 1 }}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  # Its controller makes a Service of the same name, which must not be ours.
  name: {{ $name }}-set
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ $own.replicas }}
  rolloutStrategy: {type: RollingUpdate, rollingUpdateConfiguration: {{ toJson $.Values.rollout }}}
  leaderWorkerTemplate:
    size: {{ $own.hosts }}
    restartPolicy: RecreateGroupOnPodRestart
    workerTemplate: {{- include "disagg.pod" (list $ $component) | nindent 6 }}
{{- else }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ $own.replicas }}
  # DNS may take 30 s to tell the routers of a new worker, and the old one must stay until then.
  minReadySeconds: {{ eq $component (include "disagg.front" $) | ternary 0 35 }}
  progressDeadlineSeconds: {{ add $.Values.startupSeconds 600 }}
  strategy: {type: RollingUpdate, rollingUpdate: {{ toJson $.Values.rollout }}}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template: {{- include "disagg.pod" (list $ $component) | nindent 4 }}
{{- end }}
{{- if $.Values.disruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  maxUnavailable: {{ toJson $.Values.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- $labels | nindent 6 }}
{{- end }}
{{- end }}
