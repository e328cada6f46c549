# Build this image from launch/Dockerfile and push it to your own registry. None is published.
image:
  repository: sglang-guard
  tag: ""  # the chart's appVersion if empty
  pullPolicy: IfNotPresent
imagePullSecrets: []

# disaggregated: prefill and decode workers. ordinary: workers that do both.
topology: disaggregated

# The same on every worker. No role can override these.
model:
  path: Qwen/Qwen3-0.6B
  name: ""  # the name that clients use; the path if empty
  contextLength: 8192
  pageSize: 16

# Each key is a --guard-* flag, which `sglang-guard serve --help` explains. Those that name a file are under `secrets`.
guard:
  mode: enforce
  pool: fail
  receipts: require
  checks: {}  # such as {skip: observe}
  allowFakeTransfer: false
  holdPages: true
  heldPercent: 25
  holdUntil: lease
  writeCheck: true  # false is for benchmarks only
  ownership: true  # likewise
  weightsName: ""  # set it only if prefill and decode load different checkpoints on purpose
  drills: false  # on prefill, with secrets.adminApiKey, lets a drill have a write withheld
  statusPort: 0  # 0 is ports.http plus 1100. Used unless sglang.frontEnd is http.
  # watch: false  # On unless you set this. With it, changing mode, checks, receipts or tenantMissing restarts no pod.
  scrub: false
  kvDigest: false
  tenantSource: auto  # each key, x-request-id-tenant and end user is a tenant. With none, all share one cache.
  tenantMissing: isolate
  publicPrefix: {}  # file name: content

# SGLang's own settings that must match on both legs.
sglang:
  # http: SGLang's Python server. rust: its Rust server, from SGLang 0.5.23.
  # grpc: smg's gRPC mode, up to SGLang 0.5.23, with smg as the router. Its metrics are on ports.http plus 1.
  # Both advertise the whole context, so a short pool fails helm test. So does gRPC while callers share a prefix cache.
  frontEnd: http
  transferBackend: mooncake
  kvChecksum: false  # --disaggregation-enable-kv-checksum, from SGLang 0.5.21. Not for DeepSeek-V4.
  kvCanary: none  # --kv-canary: none, log or raise. Not for MLA models, except DeepSeek-V4.

# Each is {name: SECRET, key: KEY}, for a Secret in the release's namespace.
secrets:
  apiKey: {}  # required by the router and the workers
  adminApiKey: {}  # for the workers' control routes
  # For the router's routes that list, add and remove workers. If empty, the chart makes the Secret RELEASE-router.
  # Set it if you deploy with `helm template` or Argo CD, where each rendering would make a new key.
  routerKey: {}
  hfToken: {}
  tenantSecret: {}
  # The next three need an explicit guard.tenantSource. The workers follow their content, and read the others once.
  tenantGroups: {}
  tenantSigningKey: {}
  tenantRevoked: {}  # name it from the start, even with an empty file, because adding it restarts the pods
  probeApiKey: {}  # apiKey if this and probe.url are empty
  probeApiKey2: {}  # a second tenant's

# What all workers share.
workers:
  replicas: 1
  nodes: 1  # pods in one replica; above 1 makes a LeaderWorkerSet
  # Other SGLang flags, without their dashes: {tp-size: 8, trust-remote-code: true}. false leaves a flag out.
  args: {}
  env: {}  # NAME: text, or NAME: {secretKeyRef: ...} and the other forms of valueFrom
  resources:
    limits:
      nvidia.com/gpu: 1
  shmSize: 16Gi
  startupSeconds: 3600  # to load the model
  unresponsiveSeconds: 300  # of failed health checks before a restart
  # The default needs room for one more replica of each role. Without it, swap the two numbers.
  rollingUpdate:
    maxSurge: 1
    maxUnavailable: 0
  disruptionBudget:
    enabled: true
    maxUnavailable: 1
  hostNetwork: false  # a NetworkPolicy does not protect such pods
  securityContext: {}
  annotations: {}  # of the LeaderWorkerSet or Deployment itself
  sidecars: []  # more containers, in each pod of a replica. In a LeaderWorkerSet, one's restart restarts the replica.
  # Also, as in a pod: podLabels, podAnnotations, podSecurityContext, volumes, volumeMounts, initContainers,
  # nodeSelector, tolerations, affinity, topologySpreadConstraints, priorityClassName, runtimeClassName,
  # schedulerName, serviceAccountName, resourceClaims, hostIPC.
  # The chart lets the service account read the namespace's pods, for rollout-gate. SGLang's container gets no token.

# A role takes any key of `workers`, and `image` and `guard`. Maps merge; a list replaces the shared one.
# It cannot override guard.statusPort, guard.weightsName or the tenant settings.
prefill: {}
decode: {}
ordinary: {}

# The test, drill and probe pods use the router's placement and security contexts too.
router:
  replicas: 1
  image: {}  # merged over `image`
  command: [python3, -m, sglang_router.launch_router]  # or [smg, launch]
  args:
    # A refused hand-off is retried on another prefill. cache_aware would choose the same one again, and keeps one index
    # of all tenants' prompts. power_of_two prefers a worker that fails quickly.
    policy: round_robin
    decode-policy: random  # two counters that move in step would try the same pairs again
    # Retries, health checks and readiness take the breakers' place. A prefill whose hand-offs are all refused then stays
    # in rotation until you act on its alert.
    disable-circuit-breaker: true
    health-check-interval-secs: 10  # much less can make smg give up on a worker that is only restarting
    # With smg the chart adds disable-worker-overload-protection, unless you set any worker-overload-* flag. smg shuns a
    # worker whose queue it has once seen above 8, and may not look again for 30 s while another worker is silent.
    # With tls-cert-path, the probes and jobs use HTTPS, and need a certificate for RELEASE-router that their image trusts.
    health-check-timeout-secs: 25  # a worker's /health generates a token, and waits up to 20 s for it
  env: {}
  resources:
    requests:
      cpu: 500m
      memory: 512Mi
  service:
    type: ClusterIP
    port: 80
    annotations: {}
  disruptionBudget:
    enabled: true
    maxUnavailable: 1
  securityContext:
    allowPrivilegeEscalation: false
    capabilities:
      drop: [ALL]
    seccompProfile:
      type: RuntimeDefault
  # Also, as in a pod: podLabels, podAnnotations, podSecurityContext, volumes, volumeMounts, nodeSelector,
  # tolerations, affinity, topologySpreadConstraints, priorityClassName.

# How long a stopping router or worker may take to finish its requests.
drainSeconds: 180

listenAddress: 0.0.0.0  # "::" for IPv6, or $(POD_IP)
ports:
  http: 30000  # gRPC too, in that mode
  bootstrap: 8998  # the Rust front end uses `http` instead
  distributed: 20000  # where the nodes of one replica meet
  routerMetrics: 29000

# Only the router, other workers, `scrapers` and the chart's test and drill reach a worker.
networkPolicy:
  enabled: true
  scrapers:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring
      podSelector:
        matchLabels:
          app.kubernetes.io/name: prometheus
  clients: []  # who reaches the router, in the same form; anyone if empty

# `labels` are those that your Prometheus or Grafana selects by.
monitoring:
  podMonitor:  # needs the Prometheus operator
    enabled: false
    interval: 30s
    labels: {}
  rules:  # likewise. They cover every fleet, so enable them in one release.
    enabled: false
    labels: {}
    runbookUrl: ""  # where you publish docs/runbook.md, for each alert's runbook_url
  dashboards:
    enabled: false
    labels:
      grafana_dashboard: "1"

# Runs `sglang-guard drill` in helm test, and on a schedule. Any result but a pass fails its pod.
drill:
  # inTest: true  # the default, except with gRPC workers that lack guard.drills
  enabled: false  # the schedule
  schedule: "47 */6 * * *"
  args: {}  # its other options, such as {pairs: few}
  timeoutSeconds: 1800

# Runs `sglang-guard probe` on a schedule. A finding fails the Job.
probe:
  enabled: false
  schedule: "17 3 * * *"
  url: ""  # your gateway; the router if empty
  # NAME: VALUE for every request, or NAME: [VALUE, VALUE] for two tenants.
  # A value is text, or {name: SECRET, key: KEY} if it is a credential.
  headers: {}
  args: {}  # its other options, such as {limit: 8192}
  timeoutSeconds: 1800
