{{/* The worker roles of this topology, separated by spaces. */}}
{{- define "sglang-guard.roles" -}}
{{ eq .Values.topology "ordinary" | ternary "ordinary" "prefill decode" }}
{{- end }}

{{- define "sglang-guard.routerUrl" -}}
{{ include "sglang-guard.routerScheme" . }}://{{ .Release.Name }}-router:{{ int .Values.router.service.port }}
{{- end }}

{{- define "sglang-guard.routerScheme" -}}
{{ get (.Values.router.args | default dict) "tls-cert-path" | empty | ternary "http" "https" }}
{{- end }}

{{/*
The ports that a leader opens, by name, as JSON: $
Without SGLang's Python server the guard has a port of its own. In gRPC mode SGLang's metrics have one too.
*/}}
{{- define "sglang-guard.leaderPorts" -}}
{{- $frontEnd := .Values.sglang.frontEnd }}
{{- $ports := dict "http" .Values.ports.http }}
{{- if ne $frontEnd "http" }}
{{- $_ := set $ports "guard-status" (.Values.guard.statusPort | default (add .Values.ports.http 1100)) }}
{{- end }}
{{- if eq $frontEnd "grpc" }}
{{- $_ := set $ports "sglang-metrics" (add1 .Values.ports.http) }}
{{- end }}
{{- toJson $ports }}
{{- end }}

{{/* The guard's own port, or nothing if it has none: $ */}}
{{- define "sglang-guard.statusPort" -}}
{{ with get (include "sglang-guard.leaderPorts" . | fromJson) "guard-status" }}{{ int . }}{{ end }}
{{- end }}

{{/* The Rust front end answers bootstrap requests on the port that it serves on: $ */}}
{{- define "sglang-guard.bootstrapPort" -}}
{{ eq .Values.sglang.frontEnd "rust" | ternary .Values.ports.http .Values.ports.bootstrap | int }}
{{- end }}

{{/* (list $ COMPONENT) */}}
{{- define "sglang-guard.selector" -}}
app.kubernetes.io/name: sglang-guard
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Every worker pod, or only those that serve HTTP: (list $ (list "leader" "follower")) */}}
{{- define "sglang-guard.workerSelector" -}}
matchLabels:
  app.kubernetes.io/name: sglang-guard
  app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
matchExpressions:
  - {key: sglang-guard/node, operator: In, values: {{ last . | toJson }}}
{{- end }}

{{/* Ends with the labels, so that more can follow: (list $ COMPONENT) */}}
{{- define "sglang-guard.metadata" -}}
{{- $ := first . -}}
name: {{ $.Release.Name }}-{{ last . }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "sglang-guard.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $.Release.Service }}
  helm.sh/chart: {{ $.Chart.Name }}-{{ $.Chart.Version | replace "+" "_" }}
{{- end }}

{{/* Any value as one word. JSON keeps 1048576 from becoming 1.048576e+06. */}}
{{- define "sglang-guard.word" -}}
{{ kindIs "string" . | ternary . (toJson .) | toJson }}
{{- end }}

{{/* A map of flags, as list items. */}}
{{- define "sglang-guard.flags" -}}
{{- range $flag, $value := . }}
{{- if kindIs "bool" $value }}
{{- if $value }}
- --{{ $flag }}
{{- end }}
{{- else if not (kindIs "invalid" $value) }}
- --{{ $flag }}
{{- range kindIs "slice" $value | ternary $value (list $value) }}
- {{ include "sglang-guard.word" . }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/*
Variables as list items: (list $ {NAME: KEY OF secrets} {NAME: VALUE}...). A later map wins.
References come first, so that a text can use them as $(NAME).
*/}}
{{- define "sglang-guard.env" -}}
{{- $all := dict "POD_IP" (dict "fieldRef" (dict "fieldPath" "status.podIP")) }}
{{- $secrets := deepCopy (first .).Values.secrets }}
{{- $_ := dict "name" (print (first .).Release.Name "-router") "key" "key" | or $secrets.routerKey | set $secrets "routerKey" }}
{{- range $name, $secret := index . 1 }}
{{- with get $secrets $secret }}{{ $_ := set $all $name (dict "secretKeyRef" .) }}{{ end }}
{{- end }}
{{- range slice . 2 }}
{{- range $name, $value := . }}{{ $_ := set $all $name $value }}{{ end }}
{{- end }}
{{- range $name, $value := $all }}
{{- if kindIs "map" $value }}
- {name: {{ quote $name }}, valueFrom: {{ toJson $value }}}
{{- end }}
{{- end }}
{{- range $name, $value := $all }}
{{- if not (or (kindIs "map" $value) (kindIs "invalid" $value)) }}
- {name: {{ quote $name }}, value: {{ include "sglang-guard.word" $value }}}
{{- end }}
{{- end }}
{{- end }}

{{/* (list $ OVERRIDES) */}}
{{- define "sglang-guard.image" -}}
{{- $ := first . }}
{{- $image := mergeOverwrite (deepCopy $.Values.image) (last . | default dict) }}
{{- $tag := $image.tag | default $.Chart.AppVersion -}}
image: {{ printf "%s%s%s" $image.repository (hasPrefix "sha256:" $tag | ternary "@" ":") $tag | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}

{{/* What every pod's spec has: (list $ VALUES) */}}
{{- define "sglang-guard.podSpec" -}}
{{- $values := last . -}}
{{- /* A Service named sglang would otherwise set SGLANG_PORT, which SGLang reads. */ -}}
enableServiceLinks: false
{{- with (first .).Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- with $values.podSecurityContext }}
securityContext: {{ toJson . }}
{{- end }}
{{- with pick $values "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" "runtimeClassName" "schedulerName" "serviceAccountName" "resourceClaims" "initContainers" "hostNetwork" "hostIPC" }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* The spec of a pod that runs one command and ends, up to its container's command: $ */}}
{{- define "sglang-guard.taskSpec" -}}
{{- $router := .Values.router -}}
restartPolicy: Never
automountServiceAccountToken: false
{{ include "sglang-guard.podSpec" (list . (pick $router "nodeSelector" "tolerations" "podSecurityContext")) }}
containers:
  - name: main
    {{- include "sglang-guard.image" (list . dict) | nindent 4 }}
    securityContext: {{ toJson $router.securityContext }}
    resources:
      requests: {cpu: 100m, memory: 256Mi}
{{- end }}

{{/*
The start of the args of a command that visits the router's workers. They get its keys, because only discovery and
whoever has the router's key can add a worker: $
*/}}
{{- define "sglang-guard.fleetArgs" -}}
- {{ include "sglang-guard.routerUrl" . }}
- --send-key-to-workers
{{- with include "sglang-guard.statusPort" . }}
- --status-port={{ . }}
{{- end }}
{{- end }}

{{/* The end of a task's container and of its spec, for a command that signs made-up tenants. It follows the args: $ */}}
{{- define "sglang-guard.signingKey" -}}
{{- with .Values.secrets.tenantSigningKey }}
      - --tenant-signing-key-file=/etc/sglang-guard/tenant-signing-key
    volumeMounts:
      - {name: guard, mountPath: /etc/sglang-guard, readOnly: true}
volumes:
  - name: guard
    projected:
      sources:
        - secret:
            name: {{ quote .name }}
            items: [{key: {{ quote .key }}, path: tenant-signing-key}]
{{- end }}
{{- end }}

{{/* A stopping pod first serves on for this long, until nobody sends it new requests. */}}
{{- define "sglang-guard.leaveSeconds" }}10{{ end }}

{{/* The last minute is for SGLang to stop its schedulers and free the GPU. */}}
{{- define "sglang-guard.graceSeconds" -}}
{{ add (include "sglang-guard.leaveSeconds" .) .Values.drainSeconds 60 }}
{{- end }}
