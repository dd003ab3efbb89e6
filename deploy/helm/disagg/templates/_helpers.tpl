{{/* Short enough for the names that LeaderWorkerSet builds on it. */}}
{{- define "disagg.name" -}}
{{- $name := contains "disagg" .Release.Name | ternary .Release.Name (printf "%s-disagg" .Release.Name) -}}
{{- if gt (len $name) 28 -}}
{{- $name = printf "%s-%s" (trunc 21 $name | trimSuffix "-") (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- $name -}}
{{- end -}}

{{- define "disagg.secret" -}}
{{- .Values.existingSecret | default (include "disagg.name" .) -}}
{{- end -}}

{{/* The component that serves HTTP. */}}
{{- define "disagg.front" -}}
{{- eq .Values.mode "paired" | ternary "paired" "router" -}}
{{- end -}}

{{- define "disagg.components" -}}
{{- eq .Values.mode "paired" | ternary "paired" "router context generation" -}}
{{- end -}}

{{/* Takes the root, and a component or "". */}}
{{- define "disagg.labels" -}}
app.kubernetes.io/name: disagg
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
{{- with last . }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- end -}}

{{/* Takes a dict of flags. Kubernetes would expand $(NAME) in a value. */}}
{{- define "disagg.flags" -}}
{{- range $key, $value := . }}
{{- $flag := replace "_" "-" $key }}
{{- if kindIs "bool" $value }}
{{- if or $value (not (hasPrefix "no-" $flag)) }}
- --{{ $value | ternary "" "no-" }}{{ $flag }}
{{- end }}
{{- else if kindIs "string" $value }}
{{- with $value }}
- {{ printf "--%s=%s" $flag (replace "$" "$$" .) | toJson }}
{{- end }}
{{- else }}
- --{{ $flag }}={{ toJson $value }}
{{- end }}
{{- end }}
{{- end -}}
