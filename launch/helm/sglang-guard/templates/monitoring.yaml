{{- with .Values.monitoring.podMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "sglang-guard.metadata" (list $ "workers") | nindent 2 }}
  {{- with .labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- /* Followers too: each node exports what its own ranks count. */}}
  selector: {{- include "sglang-guard.workerSelector" (list $ (list "leader" "follower")) | nindent 4 }}
  podMetricsEndpoints:
    {{- $interval := .interval }}
    {{- $ports := include "sglang-guard.leaderPorts" $ | fromJson }}
    {{- $split := hasKey $ports "guard-status" }}
    {{- range $name, $_ := hasKey $ports "sglang-metrics" | ternary (omit $ports "http") $ports }}
    - port: {{ $name }}
      path: /metrics
      interval: {{ $interval }}
      relabelings:
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
          targetLabel: sglang_role
        {{- if $split }}
        {{- /* The alerts and the dashboard join the guard's series with SGLang's, so all ports are one instance. */}}
        - action: replace
          sourceLabels: [__address__]
          regex: (.+):\d+
          replacement: ${1}:{{ int $.Values.ports.http }}
          targetLabel: instance
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_label_sglang_guard_node]
          targetLabel: sglang_node
        {{- end }}
      {{- if and $split (ne $name "guard-status") }}
      {{- /* A front end may repeat the guard's series, which must count once. A follower has them only here. */}}
      metricRelabelings:
        - action: drop
          sourceLabels: [sglang_node, __name__]
          regex: leader;sglang_guard_.+
      {{- end }}
    {{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "sglang-guard.metadata" (list $ "router") | nindent 2 }}
  {{- with .labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels: {{- include "sglang-guard.selector" (list $ "router") | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      path: /metrics
      interval: {{ .interval }}
{{- end }}
{{- end }}
{{- $missing := "is missing from the chart. It is a symbolic link in the repository: copy the chart with `helm package` or `cp -rL`." }}
{{- if .Values.monitoring.rules.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "sglang-guard.metadata" (list . "alerts") | nindent 2 }}
  {{- with .Values.monitoring.rules.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- $groups := (.Files.Get "files/rules.yaml" | fromYaml).groups | required (print "files/rules.yaml " $missing) }}
  {{- with $url := .Values.monitoring.rules.runbookUrl }}
  {{- range $groups }}
  {{- range .rules }}{{ $_ := set .annotations "runbook_url" (printf "%s#%s" $url (lower .alert)) }}{{ end }}
  {{- end }}
  {{- end }}
  groups: {{- toYaml $groups | nindent 4 }}
{{- end }}
{{- if .Values.monitoring.dashboards.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "sglang-guard.metadata" (list . "dashboard") | nindent 2 }}
  {{- with .Values.monitoring.dashboards.labels }}{{ toYaml . | nindent 4 }}{{ end }}
data:
  {{- $dashboard := .Files.Get "files/dashboard.json" }}
  {{- $_ := (fromJson $dashboard).panels | required (print "files/dashboard.json " $missing) }}
  sglang-guard.json: {{ toJson $dashboard }}
{{- end }}
