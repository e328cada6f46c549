# A model with a context of 1,048,576 tokens. Each replica spans two nodes of eight GPUs, joined by RDMA.
# It needs LeaderWorkerSet and the Prometheus operator. The sizes and names are a shape to adapt, not a tuned recipe.
model:
  path: /models/long-context
  name: long-context
  contextLength: 1048576
  pageSize: 64

guard:
  pool: fail  # a worker whose pool cannot hold the context exits, and prints the flags that fix it
  writeCheck: true
  tenantSource: header:x-request-id-tenant  # routers forward only a few header names

sglang:
  kvChecksum: true
  kvCanary: log

secrets:
  apiKey: {name: sglang, key: api-key}
  adminApiKey: {name: sglang, key: admin-api-key}
  tenantSecret: {name: tenants, key: secret}
  probeApiKey: {name: probe, key: first}
  probeApiKey2: {name: probe, key: second}

workers:
  nodes: 2
  args:
    tp-size: 16
    mem-fraction-static: 0.85
    disaggregation-ib-device: mlx5_0,mlx5_1,mlx5_2,mlx5_3
  resources:
    requests: {cpu: 64, memory: 512Gi}
    limits:
      nvidia.com/gpu: 8
      rdma/ib: 1  # as your RDMA device plugin names it
  shmSize: 64Gi
  startupSeconds: 7200
  unresponsiveSeconds: 900
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}  # no spare nodes
  # hostNetwork: true  # if RDMA needs it. The NetworkPolicy then does not protect the workers.
  securityContext:
    capabilities:
      add: [IPC_LOCK]
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  volumes:
    - name: models
      persistentVolumeClaim: {claimName: models, readOnly: true}
  volumeMounts:
    - {name: models, mountPath: /models, readOnly: true}

prefill:
  replicas: 2
  args:
    chunked-prefill-size: 16384

decode:
  replicas: 2
  args:
    max-running-requests: 64

router:
  replicas: 2
  args:
    request-timeout-secs: 3600

drainSeconds: 900

networkPolicy:
  clients:  # the gateway that sets the tenant header
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: gateway}

monitoring:
  podMonitor: {enabled: true}
  rules: {enabled: true}
  dashboards: {enabled: true}

probe:
  enabled: true
  schedule: "17 3 * * 0"
  url: https://llm.example.com  # that gateway, so that the two keys are two tenants
  args:
    limit: 1048576
    budget: 40000000  # tokens; a run takes about 30 times the limit
  timeoutSeconds: 14400
