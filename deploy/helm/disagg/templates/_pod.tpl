{{/* Takes the root and a component. */}}
{{- define "disagg.command" -}}
{{- $root := first . }}{{ $component := last . }}{{ $v := $root.Values }}{{ $own := get $v $component -}}
{{- $name := include "disagg.name" $root -}}
{{- $any := $v.ipv6 | ternary "::" "0.0.0.0" -}}
{{- $flags := dict "model" $v.model.name "drain-timeout" $v.drainSeconds -}}
{{- $http := dict "host" $any "port" 8000 "served-model-name" $v.model.servedName "api-key-file" "/secrets/api/key" -}}
{{- $device := dict "device" (gt (int $own.gpus) 0 | ternary "cuda" "cpu") -}}
{{- $secret := dict "secret-file" "/secrets/cluster/secret" -}}
{{- if gt (int $own.hosts) 1 }}
command: [torchrun]
args:
- --nnodes={{ $own.hosts }}
- --node-rank=$(NODE_RANK)
- --master-addr=$(LWS_LEADER_ADDRESS)
- --shutdown-timeout={{ add $v.drainSeconds 10 }}
- --no-python
- disagg
{{- else }}
args:
{{- end }}
{{- if eq $component "router" }}
- router
{{- $workers := dict "context-worker" (printf "%s-context:9000" $name) "generation-worker" (printf "%s-generation:9000" $name) }}
{{- $vllm := dict "engine" "vllm" "worker-key-file" "/secrets/cluster/worker-key" }}
{{- $flags = merge $flags $http $workers (eq $v.engine "vllm" | ternary $vllm $secret) }}
{{- else if eq $component "paired" }}
- serve
{{- $flags = merge $flags $http $device (dict "context" $v.context.layout "generation" $v.generation.layout) }}
{{- else }}
- worker
- "--listen={{ $v.ipv6 | ternary "[$(POD_IP)]" "$(POD_IP)" }}:9000"
{{- $flags = merge $flags $secret $device (dict "role" $component "layout" $own.layout "probe-port" 8000 "require-transport" $v.requireTransport) }}
{{- end }}
{{- include "disagg.flags" $flags }}
{{- include "disagg.flags" $own.settings }}
{{- end -}}

{{/* Takes the root and a component. */}}
{{- define "disagg.pod" -}}
{{- $root := first . }}{{ $component := last . }}{{ $v := $root.Values }}{{ $own := get $v $component -}}
{{- $front := eq $component (include "disagg.front" $root) -}}
{{- $gpus := eq $v.mode "paired" | ternary (int $v.paired.gpus) (add $v.context.gpus $v.generation.gpus) -}}
{{- $tag := $v.image.tag | default (printf "%s-%s" $root.Chart.AppVersion (gt (int $gpus) 0 | ternary "cuda" "cpu")) -}}
{{- /* A Service takes a moment to stop sending requests. A LeaderWorkerSet has no minReadySeconds to wait for DNS. */ -}}
{{- $pause := $front | ternary 5 (gt (int $own.hosts) 1 | ternary 35 0) -}}
{{- $vllm := and (eq $v.engine "vllm") (not $front) -}}
{{- $vllmTag := $v.image.vllmTag | default (printf "%s-%s" $root.Chart.AppVersion (gt (int $gpus) 0 | ternary "vllm-cuda" "vllm")) -}}
{{- /* The vllm-cuda image can run the router too, so one image serves the release. */ -}}
{{- if or $vllm (and (eq $v.engine "vllm") $gpus (not $v.image.tag)) }}{{ $tag = $vllmTag }}{{ end -}}
{{- $limits := dict -}}
{{- with $own.gpus }}{{ $_ := set $limits $v.gpuResource . }}{{ end -}}
{{- if and $v.rdma.resource (not $front) }}{{ $_ := set $limits $v.rdma.resource $v.rdma.count }}{{ end -}}
metadata:
  labels: {{- include "disagg.labels" . | nindent 4 }}
  annotations: {{ $own.podAnnotations | default dict | toJson }}
spec:
  automountServiceAccountToken: false
  # Their variables could be taken for settings.
  enableServiceLinks: false
  terminationGracePeriodSeconds: {{ add $v.drainSeconds 20 $pause }}
  securityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  imagePullSecrets: {{ toJson $v.image.pullSecrets }}
  {{- range $key, $value := pick $own "nodeSelector" "tolerations" "affinity" }}
  {{ $key }}: {{ toJson $value }}
  {{- end }}
  containers:
  - name: {{ $component }}
    image: {{ printf "%s:%s" (required "set image.repository to where you pushed the image of deploy/Dockerfile" $v.image.repository) $tag | toJson }}
    imagePullPolicy: {{ $v.image.pullPolicy }}
    {{- include ($vllm | ternary "disagg.vllm" "disagg.command") . | trim | nindent 4 }}
    env:
    - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
    {{- if gt (int $own.hosts) 1 }}
    - name: NODE_RANK
      valueFrom: {fieldRef: {fieldPath: "metadata.labels['leaderworkerset.sigs.k8s.io/worker-index']"}}
    {{- end }}
    {{- if $vllm }}
    - {name: VLLM_API_KEY, valueFrom: {secretKeyRef: {name: {{ include "disagg.secret" $root | toJson }}, key: worker-key}}}
    {{- end }}
    {{- if $v.model.tokenSecret.name }}
    - {name: HF_TOKEN, valueFrom: {secretKeyRef: {{ toJson $v.model.tokenSecret }}}}
    {{- end }}
    {{- range $own.env }}
    - {{ toJson . }}
    {{- end }}
    ports:
    - {name: http, containerPort: {{ $vllm | ternary 9000 8000 }}}
    {{- if not (or $front $vllm) }}
    - {name: grpc, containerPort: 9000}
    {{- end }}
    startupProbe:
      httpGet: {path: /health, port: http}
      periodSeconds: 5
      timeoutSeconds: 5
      failureThreshold: {{ div $v.startupSeconds 5 }}
    livenessProbe:
      httpGet: {path: /health, port: http}
      timeoutSeconds: 8
      failureThreshold: 6
    readinessProbe:
      httpGet: {path: {{ $vllm | ternary "/health" "/ready" }}, port: http}
      periodSeconds: 5
      timeoutSeconds: 8
    {{- with $pause }}
    lifecycle: {preStop: {exec: {command: [sleep, "{{ . }}"]}}}
    {{- end }}
    resources: {{ merge (deepCopy $own.resources) (dict "limits" $limits) | toJson }}
    securityContext:
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {drop: [ALL]}
    volumeMounts:
    - {name: models, mountPath: /models}
    - {name: tmp, mountPath: /tmp}
    - {name: shm, mountPath: /dev/shm}
    {{- if ne $component "paired" }}
    - {name: cluster, mountPath: /secrets/cluster, readOnly: true}
    {{- end }}
    {{- if $front }}
    - {name: api, mountPath: /secrets/api, readOnly: true}
    {{- end }}
  volumes:
  - {{ merge (dict "name" "models") ($v.model.volume | default (dict "emptyDir" dict)) | toJson }}
  - {name: tmp, emptyDir: {}}
  - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ toJson $v.sharedMemory }}}}
  {{- $secret := include "disagg.secret" $root | toJson }}
  {{- if ne $component "paired" }}
  {{- $item := and $front (eq $v.engine "vllm") | ternary "{key: worker-key, path: worker-key}" "{key: cluster, path: secret}" }}
  - {name: cluster, secret: {secretName: {{ $secret }}, defaultMode: 288, items: [{{ $item }}]}}
  {{- end }}
  {{- if $front }}
  - {name: api, secret: {secretName: {{ $secret }}, defaultMode: 288, items: [{key: api-key, path: key}]}}
  {{- end }}
{{- end -}}
