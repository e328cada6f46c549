{{- $budgets := dict "router" .Values.router.disruptionBudget }}
{{- range include "sglang-guard.roles" . | splitList " " }}
{{- $_ := set $budgets . (include "sglang-guard.roleValues" (list $ .) | fromJson).disruptionBudget }}
{{- end }}
{{- range $component, $budget := $budgets }}
{{- if $budget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "sglang-guard.metadata" (list $ $component) | nindent 2 }}
spec:
  maxUnavailable: {{ toJson $budget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  {{- /* Followers count too: evicting one stops its whole replica. */}}
  selector:
    matchLabels: {{- include "sglang-guard.selector" (list $ $component) | nindent 6 }}
{{- end }}
{{- end }}
