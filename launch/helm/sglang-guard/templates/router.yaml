{{- $router := .Values.router }}
{{- $metadata := include "sglang-guard.metadata" (list . "router") | nindent 2 }}
{{- $selector := include "sglang-guard.selector" (list . "router") }}
{{- $own := dict "host" .Values.listenAddress "port" .Values.ports.http "shutdown-grace-period-secs" .Values.drainSeconds }}
{{- $own = merge $own (dict "prometheus-host" .Values.listenAddress "prometheus-port" .Values.ports.routerMetrics) }}
{{- $own = merge $own (dict "service-discovery" true "service-discovery-namespace" .Release.Namespace "service-discovery-port" .Values.ports.http) }}
{{- $_ := set $own "pd-disaggregation" (ne .Values.topology "ordinary") }}
{{- range $role := include "sglang-guard.roles" . | splitList " " }}
{{- $pairs := list "sglang-guard/node=leader" }}
{{- range $label, $value := include "sglang-guard.selector" (list $ $role) | fromYaml }}
{{- $pairs = printf "%s=%s" $label $value | append $pairs }}
{{- end }}
{{- $_ := set $own (printf "%s-selector" $role | trimPrefix "ordinary-") $pairs }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- $metadata }}
spec:
  replicas: {{ int $router.replicas }}
  {{- /* A router is ready only when it has workers. */}}
  {{- $startup := 0 }}
  {{- range include "sglang-guard.roles" . | splitList " " }}
  {{- $startup = max $startup (include "sglang-guard.roleValues" (list $ .) | fromJson).startupSeconds }}
  {{- end }}
  progressDeadlineSeconds: {{ add $startup 600 }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels:
        {{- $selector | nindent 8 }}
        {{- with $router.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- with $router.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ .Release.Name }}-router
      terminationGracePeriodSeconds: {{ include "sglang-guard.graceSeconds" . }}
      {{- include "sglang-guard.podSpec" (list . $router) | nindent 6 }}
      containers:
        - name: router
          {{- include "sglang-guard.image" (list . $router.image) | nindent 10 }}
          command: {{ toJson $router.command }}
          args:
            {{- print (include "sglang-guard.flags" $router.args) (include "sglang-guard.flags" $own) | trim | nindent 12 }}
            {{- if .Values.secrets.apiKey }}
            - --api-key=$(API_KEY)
            {{- end }}
          env:
            {{- $secrets := dict "API_KEY" "apiKey" "HF_TOKEN" "hfToken" }}
            {{- include "sglang-guard.env" (list . $secrets $router.env) | trim | nindent 12 }}
          resources: {{ toJson $router.resources }}
          securityContext: {{ toJson $router.securityContext }}
          terminationMessagePolicy: FallbackToLogsOnError
          ports:
            - {name: http, containerPort: {{ int .Values.ports.http }}}
            - {name: metrics, containerPort: {{ int .Values.ports.routerMetrics }}}
          readinessProbe:
            httpGet: {path: /readiness, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /liveness, port: http}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop:
              exec:
                command: [sleep, "{{ include "sglang-guard.leaveSeconds" . }}"]
          {{- with $router.volumeMounts }}
          volumeMounts: {{- toYaml . | nindent 12 }}
          {{- end }}
      {{- with $router.volumes }}
      volumes: {{- toYaml . | nindent 8 }}
      {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- $metadata }}
  {{- with $router.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $router.service.type }}
  selector: {{- $selector | nindent 4 }}
  ports:
    - {name: http, port: {{ int $router.service.port }}, targetPort: http}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- $metadata }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- $metadata }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- $metadata }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ .Release.Name }}-router
subjects:
  - kind: ServiceAccount
    name: {{ .Release.Name }}-router
    namespace: {{ .Release.Namespace | quote }}
