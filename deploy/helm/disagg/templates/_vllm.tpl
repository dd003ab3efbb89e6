{{/* A vLLM server's command. Takes the root and a role. */}}
{{- define "disagg.vllm" -}}
{{- $v := (first .).Values }}{{ $role := last . }}{{ $own := get $v $role }}{{ $layout := nospace $own.layout -}}
{{- $extra := dict "host" "$(POD_IP)" "secret_file" "/secrets/cluster/secret" -}}
{{- with $v.requireTransport }}{{ $_ := set $extra "require_transport" . }}{{ end -}}
{{- $transfer := dict "kv_connector" "DisaggConnector" "kv_connector_module_path" "disagg.connectors.vllm" -}}
{{- $_ := merge $transfer (dict "kv_role" (eq $role "context" | ternary "kv_producer" "kv_consumer") "kv_connector_extra_config" $extra) -}}
{{- $flags := dict "port" 9000 "enable-prompt-tokens-details" true "shutdown-timeout" $v.drainSeconds -}}
{{- if not $own.gpus -}}
{{- $_ := merge $flags (dict "dtype" "float32" "compilation-config" (toJson (dict "mode" 1 "backend" "eager"))) -}}
{{- $_ := merge $flags (dict "kv-cache-memory-bytes" "1G" "gpu-memory-utilization" 0.1) -}}
{{- end -}}
{{- $_ := set $flags "tensor-parallel-size" (regexFind "tp=[0-9]+" $layout | trimPrefix "tp=") -}}
{{- $_ := set $flags "pipeline-parallel-size" (regexFind "pp=[0-9]+" $layout | trimPrefix "pp=") }}
command: [vllm]
args:
- serve
- {{ replace "$" "$$" $v.model.name | toJson }}
- --host=$(POD_IP)
- {{ printf "--kv-transfer-config=%s" (toJson $transfer) | toJson }}
{{- include "disagg.flags" (merge (deepCopy $own.settings) $flags) }}
{{- end -}}
