{{- /* A pod's spec: $ */}}
{{- define "sglang-guard.drillSpec" -}}
{{- /* With drill.args.gateway, the probe's two keys are the two tenants. */}}
{{- $tenants := dict }}
{{- if hasKey (.Values.drill.args | default dict) "gateway" }}
{{- range $name, $secret := dict "PROBE_API_KEY" .Values.secrets.probeApiKey "PROBE_API_KEY_2" .Values.secrets.probeApiKey2 }}
{{- $_ := required "drill.args.gateway needs secrets.probeApiKey and secrets.probeApiKey2." ($secret | default nil) | dict "secretKeyRef" | set $tenants $name }}
{{- end }}
{{- end -}}
{{ include "sglang-guard.taskSpec" . }}
    command: [python3, -m, sglang_guard.cli, drill]
    env: {{- include "sglang-guard.env" (list . (dict "SGLANG_API_KEY" "apiKey" "SGLANG_ADMIN_API_KEY" "adminApiKey" "SGLANG_ROUTER_KEY" "routerKey") $tenants) | trim | nindent 6 }}
    args:
      {{- include "sglang-guard.fleetArgs" . | nindent 6 }}
      {{- include "sglang-guard.flags" .Values.drill.args | trim | nindent 6 }}
{{- /* Only workers that refuse every unsigned request, a drill's too, make it need the key. */}}
{{- if and (eq .Values.guard.tenantMissing "reject") (not .Values.guard.drills) }}
{{- include "sglang-guard.signingKey" . }}
{{- end }}
{{- end }}

{{- $drill := .Values.drill }}
{{- $able := or (ne .Values.sglang.frontEnd "grpc") (and .Values.guard.drills .Values.secrets.adminApiKey) | empty | not }}
{{- if and (not $able) (or $drill.enabled $drill.inTest) }}
{{- fail "A drill needs an HTTP route for its requests, which gRPC workers lack without guard.drills and secrets.adminApiKey. Set both, or drop drill.enabled and drill.inTest." }}
{{- end }}
{{- if hasKey $drill "inTest" | ternary $drill.inTest $able }}
---
apiVersion: v1
kind: Pod
metadata:
  {{- include "sglang-guard.metadata" (list . "drill") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-weight: "1"
    helm.sh/hook-delete-policy: before-hook-creation
spec: {{- include "sglang-guard.drillSpec" . | nindent 2 }}
{{- end }}
{{- if $drill.enabled }}
---
apiVersion: batch/v1
kind: CronJob
{{- /* SGLangGuardDrillFailed knows it by the end of its name. */}}
metadata: {{- include "sglang-guard.metadata" (list . "guard-drill") | nindent 2 }}
spec:
  schedule: {{ quote $drill.schedule }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      {{- /* A second try must not hide a finding. */}}
      backoffLimit: 0
      activeDeadlineSeconds: {{ int $drill.timeoutSeconds }}
      template:
        metadata:
          labels: {{- include "sglang-guard.selector" (list . "drill") | nindent 12 }}
        spec: {{- include "sglang-guard.drillSpec" . | nindent 10 }}
{{- end }}
