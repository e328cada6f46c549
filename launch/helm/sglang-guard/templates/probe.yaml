{{- if .Values.probe.enabled }}
{{- $probe := .Values.probe -}}
apiVersion: batch/v1
kind: CronJob
metadata: {{- include "sglang-guard.metadata" (list . "probe") | nindent 2 }}
spec:
  schedule: {{ quote $probe.schedule }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      {{- /* A second try must not hide a finding. */}}
      backoffLimit: 0
      activeDeadlineSeconds: {{ int $probe.timeoutSeconds }}
      template:
        metadata:
          labels: {{- include "sglang-guard.selector" (list . "probe") | nindent 12 }}
        spec:
          {{- include "sglang-guard.taskSpec" . | nindent 10 }}
              command: [python3, -m, sglang_guard.cli, probe]
              args:
                - {{ $probe.url | default (include "sglang-guard.routerUrl" .) | quote }}
                {{- $flags := merge (deepCopy ($probe.args | default dict)) (dict "model" (.Values.model.name | default .Values.model.path)) }}
                {{- include "sglang-guard.flags" $flags | trim | nindent 16 }}
              env:
                {{- /* The fleet's own key goes only to the fleet's own router. */}}
                {{- $key := or .Values.secrets.probeApiKey $probe.url | empty | ternary "apiKey" "probeApiKey" }}
                {{- include "sglang-guard.env" (list . (dict "PROBE_API_KEY" $key "PROBE_API_KEY_2" "probeApiKey2")) | trim | nindent 16 }}
{{- end }}
