{{- if not .Values.existingSecret }}
{{- $name := include "disagg.name" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "disagg.labels" (list . "") | nindent 4 }}
data:
  {{- range list "cluster" "api-key" "worker-key" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 48 | b64enc) | quote }}
  {{- end }}
{{- end }}
