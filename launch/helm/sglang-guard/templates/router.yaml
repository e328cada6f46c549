{{- $router := .Values.router }}
{{- $scheme := include "sglang-guard.routerScheme" . | upper }}
{{- $metadata := include "sglang-guard.metadata" (list . "router") | nindent 2 }}
{{- $selector := include "sglang-guard.selector" (list . "router") }}
{{- $revision := include "sglang-guard.revision" . }}
{{- $own := dict "host" .Values.listenAddress "port" .Values.ports.http "shutdown-grace-period-secs" .Values.drainSeconds }}
{{- $own = merge $own (dict "prometheus-host" .Values.listenAddress "prometheus-port" .Values.ports.routerMetrics) }}
{{- $own = merge $own (dict "service-discovery" true "service-discovery-namespace" .Release.Namespace "service-discovery-port" .Values.ports.http) }}
{{- $_ := set $own "pd-disaggregation" (ne .Values.topology "ordinary") }}
{{- /* sglang-router has no such flag. */}}
{{- if and (eq (first $router.command) "smg") (not (regexMatch "worker-overload" (keys ($router.args | default dict) | join " "))) }}
{{- $_ := set $own "disable-worker-overload-protection" true }}
{{- end }}
{{- /* sglang-router takes only the last of a repeated flag, so the operator's own keys join the chart's. */}}
{{- $keys := get ($router.args | default dict) "control-plane-api-keys" | default list }}
{{- $keys = append (kindIs "slice" $keys | ternary $keys (list $keys)) "sglang-guard:sglang-guard:admin:$(ROUTER_KEY)" }}
{{- $_ := set $own "control-plane-api-keys" $keys }}
{{- range $role := include "sglang-guard.roles" . | splitList " " }}
{{- $pairs := list "sglang-guard/node=leader" }}
{{- with $revision }}{{ $pairs = print "sglang-guard/revision=" . | append $pairs }}{{ end }}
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
  progressDeadlineSeconds: {{ include "sglang-guard.progressSeconds" . }}
  {{- /* All at once, because an old router soon has no workers. */}}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 100%, maxUnavailable: 0}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels:
        {{- $selector | nindent 8 }}
        {{- with $revision }}
        sglang-guard/revision: {{ quote . }}
        {{- end }}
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
            {{- print (include "sglang-guard.flags" (omit ($router.args | default dict) "control-plane-api-keys")) (include "sglang-guard.flags" $own) | trim | nindent 12 }}
            {{- if .Values.secrets.apiKey }}
            - --api-key=$(API_KEY)
            {{- end }}
          env:
            {{- $secrets := dict "API_KEY" "apiKey" "ROUTER_KEY" "routerKey" "HF_TOKEN" "hfToken" }}
            {{- include "sglang-guard.env" (list . $secrets $router.env) | trim | nindent 12 }}
          resources: {{ toJson $router.resources }}
          securityContext: {{ toJson $router.securityContext }}
          terminationMessagePolicy: FallbackToLogsOnError
          ports:
            - {name: http, containerPort: {{ int .Values.ports.http }}}
            - {name: metrics, containerPort: {{ int .Values.ports.routerMetrics }}}
          startupProbe:
            httpGet: {path: /liveness, port: http, scheme: {{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readiness, port: http, scheme: {{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /liveness, port: http, scheme: {{ $scheme }}}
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
        {{- /* The router's own image need not have the guard. */}}
        {{- if $revision }}{{ include "sglang-guard.gate" (list . (omit $router "image")) | nindent 8 }}{{ end }}
      {{- if or $revision $router.volumes }}
      volumes:
        {{- if $revision }}{{ include "sglang-guard.gateVolume" . | nindent 8 }}{{ end }}
        {{- with $router.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- end }}
{{- if not .Values.secrets.routerKey }}
{{- $kept := lookup "v1" "Secret" .Release.Namespace (print .Release.Name "-router") | dig "data" "key" "" }}
---
# helm upgrade keeps this key. A rendering that cannot see the cluster makes a new one: set secrets.routerKey for that.
apiVersion: v1
kind: Secret
metadata: {{- $metadata }}
data:
  key: {{ $kept | default (randAlphaNum 48 | b64enc) | quote }}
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
{{- $accounts := list (print .Release.Name "-router") }}
{{- if $revision }}
{{- range list "prefill" "decode" }}{{ $accounts = include "sglang-guard.workerAccount" (list $ .) | append $accounts }}{{ end }}
{{- end }}
subjects:
  {{- range uniq $accounts }}
  - {kind: ServiceAccount, name: {{ quote . }}, namespace: {{ quote $.Release.Namespace }}}
  {{- end }}
