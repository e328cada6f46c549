apiVersion: v1
kind: Pod
metadata:
  {{- include "sglang-guard.metadata" (list . "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "sglang-guard.taskSpec" . | nindent 2 }}
      command: [python3, -m, sglang_guard.inspect.smoke]
      env: {{- include "sglang-guard.env" (list . (dict "API_KEY" "apiKey")) | trim | nindent 8 }}
      args:
        - {{ include "sglang-guard.routerUrl" . }}
        {{- with include "sglang-guard.statusPort" . }}
        - --status-port={{ . }}
        {{- end }}
  {{- include "sglang-guard.signingKey" . | nindent 2 }}
