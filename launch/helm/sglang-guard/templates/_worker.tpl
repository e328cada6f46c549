{{/* A role's values over the shared ones, as JSON: (list $ ROLE) */}}
{{- define "sglang-guard.roleValues" -}}
{{- $values := (first .).Values }}
{{- /* Not in values.yaml, because `helm upgrade --reuse-values` does not read that. */}}
{{- $guard := mergeOverwrite (dict "watch" true) (deepCopy $values.guard) }}
{{- mergeOverwrite (deepCopy $values.workers) (dict "guard" $guard) (get $values (last .) | default dict | deepCopy) | toJson }}
{{- end }}

{{/* The keys of `secrets` that a worker reads as files. */}}
{{- define "sglang-guard.secretFiles" }}tenantSecret tenantGroups tenantSigningKey tenantRevoked{{ end }}

{{/* The settings that a running worker takes from its file, as JSON. There are none unless it watches: GUARD */}}
{{- define "sglang-guard.liveSettings" -}}
{{ .watch | empty | ternary dict (pick . "mode" "checks" "receipts" "tenantMissing") | toJson }}
{{- end }}

{{/* The guard's other settings, as list items: (list $ GUARD) */}}
{{- define "sglang-guard.guardFlags" -}}
{{- $ := first . }}
{{- $guard := deepCopy (last .) }}
{{- with include "sglang-guard.liveSettings" $guard | fromJson }}
{{- range $key, $_ := . }}{{ $_ := unset $guard $key }}{{ end }}
- --guard-config=/etc/sglang-guard/settings.yaml
{{- else }}
{{- $_ := unset $guard "watch" }}
{{- end }}
{{- range $key, $value := omit $guard "checks" "publicPrefix" }}
{{- if toString $value }}
- {{ printf "--guard-%s=%v" (kebabcase $key) $value | toJson }}
{{- end }}
{{- end }}
{{- range $check, $mode := $guard.checks }}
- --guard-checks={{ $check }}={{ $mode }}
{{- end }}
{{- range $file, $_ := $guard.publicPrefix }}
- --guard-public-prefix=/etc/sglang-guard/public/{{ $file }}
{{- end }}
{{- range include "sglang-guard.secretFiles" $ | splitList " " }}
{{- if get $.Values.secrets . }}
- --guard-{{ kebabcase . }}-file=/etc/sglang-guard/{{ kebabcase . }}
{{- end }}
{{- end }}
{{- end }}

{{/* The tenants' files in /etc/sglang-guard, as list items: $ */}}
{{- define "sglang-guard.guardFiles" -}}
{{- range $file := include "sglang-guard.secretFiles" . | splitList " " }}
{{- with get $.Values.secrets $file }}
- secret:
    name: {{ quote .name }}
    items: [{key: {{ quote .key }}, path: {{ kebabcase $file }}}]
{{- end }}
{{- end }}
{{- with .Values.guard.publicPrefix }}
- configMap:
    name: {{ $.Release.Name }}-public-prefix
    items:
      {{- range $file, $_ := . }}
      - {key: {{ quote $file }}, path: public/{{ $file }}}
      {{- end }}
{{- end }}
{{- end }}

{{/* SGLang's flags, as list items. The chart's own come last, so that they win: (list $ ROLE VALUES) */}}
{{- define "sglang-guard.sglangFlags" -}}
{{- $values := (first .).Values }}
{{- $role := index . 1 }}
{{- $worker := last . }}
{{- $own := dict "model-path" $values.model.path "served-model-name" ($values.model.name | default $values.model.path) }}
{{- $own = merge $own (dict "context-length" $values.model.contextLength "page-size" $values.model.pageSize) }}
{{- $own = merge $own (dict "host" $values.listenAddress "port" $values.ports.http "enable-metrics" true) }}
{{- $_ := set $own "smg-grpc-mode" (eq $values.sglang.frontEnd "grpc") }}
{{- if ne $values.sglang.kvCanary "none" }}
{{- $_ := set $own "kv-canary" $values.sglang.kvCanary }}
{{- end }}
{{- if ne $role "ordinary" }}
{{- $_ := set $own "disaggregation-mode" $role }}
{{- $_ := set $own "disaggregation-transfer-backend" $values.sglang.transferBackend }}
{{- $_ := set $own "disaggregation-bootstrap-port" (include "sglang-guard.bootstrapPort" (first .)) }}
{{- $_ := set $own "disaggregation-enable-kv-checksum" $values.sglang.kvChecksum }}
{{- end }}
{{- if gt (int $worker.nodes) 1 }}
{{- $_ := set $own "nnodes" $worker.nodes }}
{{- $_ := set $own "node-rank" "$(LWS_WORKER_INDEX)" }}
{{- $_ := set $own "dist-init-addr" (printf "$(LWS_LEADER_ADDRESS):%d" (int $values.ports.distributed)) }}
{{- end }}
{{- include "sglang-guard.flags" $worker.args }}
{{- include "sglang-guard.flags" $own }}
{{- if $values.secrets.apiKey }}
- --api-key=$(API_KEY)
{{- end }}
{{- if $values.secrets.adminApiKey }}
- --admin-api-key=$(ADMIN_API_KEY)
{{- end }}
{{- end }}

{{/* A pod template. Only a leader serves HTTP; a one-node replica is a leader: (list $ ROLE leader|follower) */}}
{{- define "sglang-guard.workerPod" -}}
{{- $ := first . }}
{{- $role := index . 1 }}
{{- $node := last . }}
{{- $worker := include "sglang-guard.roleValues" (list $ $role) | fromJson }}
{{- $revision := include "sglang-guard.revision" $ }}
{{- if $revision }}{{ $_ := set $worker "serviceAccountName" (include "sglang-guard.workerAccount" (list $ $role)) }}{{ end }}
{{- $files := include "sglang-guard.guardFiles" $ | trim }}
{{- if $worker.guard.watch }}
{{- $settings := dict "name" (printf "%s-%s-settings" $.Release.Name $role) "items" (list (dict "key" "settings.yaml" "path" "settings.yaml")) }}
{{- $files = printf "%s\n- configMap: %s" $files (toJson $settings) | trim }}
{{- end }}
{{- $frontEnd := $.Values.sglang.frontEnd }}
{{- $bootstraps := and (eq $role "prefill") (eq $node "leader") }}
{{- $annotations := $worker.podAnnotations | default dict }}
{{- if $bootstraps }}
{{- $_ := set $annotations "sglang.ai/bootstrap-port" (include "sglang-guard.bootstrapPort" $) }}
{{- end }}
{{- with $.Values.guard.publicPrefix }}
{{- $_ := set $annotations "sglang-guard/public-prefix" (toJson . | sha256sum) }}
{{- end -}}
metadata:
  labels:
    {{- include "sglang-guard.selector" (list $ $role) | nindent 4 }}
    sglang-guard/node: {{ $node }}
    {{- with $revision }}
    sglang-guard/revision: {{ quote . }}
    {{- end }}
    {{- with $worker.podLabels }}{{ toYaml . | nindent 4 }}{{ end }}
  {{- with $annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: {{ include "sglang-guard.graceSeconds" $ }}
  {{- include "sglang-guard.podSpec" (list $ $worker) | nindent 2 }}
  {{- if $worker.hostNetwork }}
  dnsPolicy: ClusterFirstWithHostNet
  {{- end }}
  containers:
    - name: sglang
      {{- include "sglang-guard.image" (list $ $worker.image) | nindent 6 }}
      command: [python3, -m, sglang_guard.launch]
      args:
        {{- include "sglang-guard.guardFlags" (list $ $worker.guard) | trim | nindent 8 }}
        {{- include "sglang-guard.sglangFlags" (list $ $role $worker) | trim | nindent 8 }}
      env:
        {{- $secrets := dict "API_KEY" "apiKey" "ADMIN_API_KEY" "adminApiKey" "HF_TOKEN" "hfToken" }}
        {{- $own := eq $frontEnd "rust" | ternary (dict "SGLANG_RUST_SERVER" "1") dict }}
        {{- include "sglang-guard.env" (list $ $secrets (dict "SGLANG_HOST_IP" "$(POD_IP)") $worker.env $own) | trim | nindent 8 }}
      resources: {{ toJson $worker.resources }}
      securityContext: {{ toJson $worker.securityContext }}
      terminationMessagePolicy: FallbackToLogsOnError
      ports:
        {{- /* A follower opens the port too, for a stub. On the host's network that must be known. */}}
        - {name: http, containerPort: {{ int $.Values.ports.http }}}
        {{- if eq $node "leader" }}
        {{- range $name, $port := omit (include "sglang-guard.leaderPorts" $ | fromJson) "http" }}
        - {name: {{ $name }}, containerPort: {{ int $port }}}
        {{- end }}
        {{- end }}
        {{- if and $bootstraps (ne $frontEnd "rust") }}
        - {name: bootstrap, containerPort: {{ int $.Values.ports.bootstrap }}}
        {{- end }}
      {{- $leave := include "sglang-guard.leaveSeconds" $ }}
      {{- if eq $node "leader" }}
      {{- /* The other probes wait for this one, so an unguarded worker never gets traffic. */}}
      startupProbe:
        exec:
          command: [python3, -m, sglang_guard.inspect.ready, "{{ include "sglang-guard.statusPort" $ | default (int $.Values.ports.http) }}"]
        periodSeconds: 5
        timeoutSeconds: 60
        failureThreshold: {{ div (add $worker.startupSeconds 4) 5 }}
      {{- $health := dict "httpGet" (dict "path" "/health" "port" "http") }}
      {{- if eq $frontEnd "grpc" }}
      {{- /* Under this name the health service also reports a scheduler that is stuck. */}}
      {{- $health = dict "grpc" (dict "port" (int $.Values.ports.http) "service" "sglang.grpc.scheduler.SglangScheduler") }}
      {{- end }}
      readinessProbe:
        {{- toYaml $health | nindent 8 }}
        periodSeconds: 10
        timeoutSeconds: 25
        failureThreshold: 3
      livenessProbe:
        {{- toYaml $health | nindent 8 }}
        periodSeconds: 30
        timeoutSeconds: 25
        failureThreshold: {{ div (add $worker.unresponsiveSeconds 29) 30 }}
      {{- end }}
      {{- $wait := list "sleep" $leave }}
      {{- $drained := add $leave $.Values.drainSeconds | toString }}
      {{- if eq $node "follower" }}
      {{- /* A leader needs its followers while draining, and no longer than it lives. */}}
      {{- $wait = list "python3" "-m" "sglang_guard.inspect.linger" (int $.Values.ports.distributed | toString) $drained }}
      {{- else if eq $frontEnd "grpc" }}
      {{- /* The gRPC server gives requests only 5 s after SIGTERM. */}}
      {{- $wait = list "sleep" $drained }}
      {{- end }}
      lifecycle:
        preStop:
          exec:
            command: {{ toJson $wait }}
      volumeMounts:
        - {name: shm, mountPath: /dev/shm}
        {{- if $files }}
        - {name: guard, mountPath: /etc/sglang-guard, readOnly: true}
        {{- end }}
        {{- with $worker.volumeMounts }}{{ toYaml . | nindent 8 }}{{ end }}
    {{- with $worker.sidecars }}{{ toYaml . | nindent 4 }}{{ end }}
    {{- if $revision }}{{ include "sglang-guard.gate" (list $ $worker) | nindent 4 }}{{ end }}
  volumes:
    {{- if $revision }}{{ include "sglang-guard.gateVolume" $ | nindent 4 }}{{ end }}
    - name: shm
      emptyDir: {medium: Memory, sizeLimit: {{ quote $worker.shmSize }}}
    {{- with $files }}
    - name: guard
      projected:
        sources: {{- nindent 10 . }}
    {{- end }}
    {{- with $worker.volumes }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}

{{/*
The parallel sizes that a role's args give, under any spelling that SGLang takes, as JSON: ARGS
`unknown` is set if a size may come from a variable or a file, or if a flag makes SGLang arrange the ranks anew.
*/}}
{{- define "sglang-guard.sizes" -}}
{{- $spellings := dict "tp" (list "tp-size" "tensor-parallel-size") "pp" (list "pp-size" "pipeline-parallel-size") }}
{{- $_ := set $spellings "dp" (list "dp-size" "data-parallel-size") }}
{{- $_ := set $spellings "attnDp" (list "attn-dp-size" "attention-data-parallel-size") }}
{{- $sizes := dict }}
{{- range $flag, $value := . }}
{{- if $value }}
{{- if regexMatch "^config$|^elastic-ep-|dwdp|prefill-(cp|context-parallel)" $flag }}{{ $_ := set $sizes "unknown" true }}{{ end }}
{{- range $size, $names := $spellings }}
{{- if or (hasPrefix $flag (first $names)) (hasPrefix $flag (last $names)) }}
{{- if and (regexMatch "^[1-9][0-9]*$" (toString $value)) (not (hasKey $sizes $size)) }}
{{- $_ := set $sizes $size (int $value) }}
{{- else }}
{{- $_ := set $sizes "unknown" true }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- toJson $sizes }}
{{- end }}
