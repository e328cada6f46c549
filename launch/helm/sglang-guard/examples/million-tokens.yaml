# A model of the GLM-5 or DeepSeek-V3.2 kind (MLA, sparse attention, experts, an MTP layer) with a context of 1,048,576
# tokens, on SGLang 1.0.1. A replica spans nodes of eight GPUs, joined by RDMA: two for prefill, and four for decode.
# It needs LeaderWorkerSet and the Prometheus operator. The sizes and names are a shape to adapt, not a tuned recipe.
#
# sglang.kvCanary stays off, because SGLang has no canary for such a KV pool and would not start.
model:
  path: /models/long-context
  name: long-context
  contextLength: 1048576
  pageSize: 64  # sparse attention needs it

guard:
  # Each group of DP attention has a pool of its own. A worker exits if one of them cannot hold the context, and
  # prints the flags that fix it.
  pool: fail
  drills: true  # so that the drill tests the write check too
  tenantSource: header:x-request-id-tenant  # routers forward only a few header names

secrets:
  apiKey: {name: sglang, key: api-key}
  adminApiKey: {name: sglang, key: admin-api-key}
  tenantSecret: {name: tenants, key: secret}
  probeApiKey: {name: probe, key: first}
  probeApiKey2: {name: probe, key: second}

workers:
  annotations:
    # A replica's nodes have one value of this node label, and no other replica has it.
    leaderworkerset.sigs.k8s.io/exclusive-topology: example.com/rack
  args:
    kv-cache-dtype: fp8_e4m3
    mem-fraction-static: 0.85
    moe-a2a-backend: deepep
    moe-dense-tp-size: 1
    # MTP: the model's own extra layer is the draft model. Prefill runs it too, to fill the draft's KV.
    speculative-algorithm: EAGLE
    speculative-num-steps: 2
    speculative-eagle-topk: 1
    speculative-num-draft-tokens: 3
    disaggregation-ib-device: mlx5_0,mlx5_1,mlx5_2,mlx5_3
  env:
    # How long one leg waits for the other. SGLang's 300 s would fail a request that queues behind one long prompt.
    SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT: "3600"
    SGLANG_DISAGGREGATION_WAITING_TIMEOUT: "3600"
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
  nodes: 2
  args:
    tp-size: 16
    attn-dp-size: 2  # before SGLang 0.5.22: dp-size, with enable-dp-attention
    deepep-mode: normal
    chunked-prefill-size: 32768  # shared between the groups
    enable-hierarchical-cache: true
    hicache-size: 128  # gigabytes of host memory for each rank
  resources:
    requests: {memory: 1536Gi}

decode:
  replicas: 2
  nodes: 4
  args:
    tp-size: 32
    attn-dp-size: 32
    enable-dp-lm-head: true
    deepep-mode: low_latency
    max-running-requests: 512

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

drill:
  enabled: true

probe:
  enabled: true
  schedule: "17 3 * * 0"
  url: https://llm.example.com  # that gateway, so that the two keys are two tenants
  args:
    limit: 1048576
    budget: 40000000  # tokens; a run takes about 30 times the limit
  timeoutSeconds: 14400
