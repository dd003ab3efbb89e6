{{/* Refuses values that could not work, or that would have no effect. */}}
{{- define "disagg.check" -}}
{{- $plain := dict "replicas" 1 "hosts" 1 -}}
{{- range $section := eq .mode "paired" | ternary (list "context" "generation" "router") (list "paired") }}
{{- range $key, $value := omit (get $ $section) "layout" }}
{{- if and $value (ne (toString $value) (toString (get $plain $key))) }}
{{- fail (printf "%s.%s has no effect in %s mode; see values.yaml" $section $key $.mode) }}
{{- end }}
{{- end }}
{{- end }}
{{- if and (eq .mode "paired") (or .requireTransport .rdma.resource) }}
{{- fail "requireTransport and rdma have no effect in paired mode, where no cache leaves its pod" }}
{{- end }}
{{- if and (eq .engine "vllm") (ne (empty .context.gpus) (empty .generation.gpus)) }}
{{- fail "only one role has GPUs, but both servers need the same build of vLLM; give both GPUs, or neither" }}
{{- end }}
{{- if and (ne (empty .context.gpus) (empty .generation.gpus)) (not (and .context.settings.dtype .generation.settings.dtype)) }}
{{- fail "only one role has GPUs, so their dtypes would differ; give both GPUs, or both the same settings.dtype" }}
{{- end }}
{{- if and (eq .engine "vllm") (or (eq .mode "paired") (gt (add .context.hosts .generation.hosts) 2) (regexMatch "layers|attention_dp" (cat .context.layout .generation.layout))) }}
{{- fail "engine vllm has been checked only in separate mode, with one host for each server and layouts of tp and pp" }}
{{- end }}
{{- if .serviceMonitor.vllm }}
{{- if not (and .serviceMonitor.enabled (eq .engine "vllm")) }}
{{- fail "serviceMonitor.vllm has no effect without serviceMonitor.enabled and engine vllm" }}
{{- end }}
{{- if and .networkPolicy.enabled (not .networkPolicy.scrapers) }}
{{- fail "the network policy would keep Prometheus from the vLLM servers; name its pods in networkPolicy.scrapers" }}
{{- end }}
{{- end }}
{{- range $role := list "context" "generation" }}
{{- $own := get $ $role }}{{ $layout := nospace $own.layout }}
{{- $stages := regexFind "pp=[0-9]+" $layout | trimPrefix "pp=" | default (len (splitList "+" $layout)) }}
{{- $ranks := mul (regexFind "tp=[0-9]+" $layout | trimPrefix "tp=" | default 1) $stages }}
{{- if mod $ranks $own.hosts }}
{{- fail (printf "%s.hosts must divide the %d ranks of its layout" $role $ranks) }}
{{- end }}
{{- if and (eq $.engine "vllm") $own.gpus (lt (int $own.gpus) $ranks) }}
{{- fail (printf "vLLM needs a GPU for each rank; raise %s.gpus to %d" $role $ranks) }}
{{- end }}
{{- end }}
{{- end -}}
