# Every branch of the templates at once, and no guard setting at its default. Not meant to run.
imagePullSecrets: [{name: pull}]
model: {contextLength: 1048576, pageSize: 64}
guard:
  mode: observe
  pool: clamp
  receipts: optional
  checks: {skip: enforce, pool: enforce}
  allowFakeTransfer: true
  drills: true
  statusPort: 31000
  holdPages: false
  heldPercent: 40
  holdUntil: confirmed
  writeCheck: false
  ownership: false
  weightsName: "made up: fp8, and bf16"
  scrub: true
  kvDigest: true
  tenantSource: header:x-request-id-tenant
  tenantMissing: reject
  publicPrefix: {system.txt: "You are made up.\n", ids.json: "[1, 2, 3]"}
sglang: {transferBackend: nixl, kvChecksum: true, kvCanary: log}
secrets:
  apiKey: {name: keys, key: api}
  adminApiKey: {name: keys, key: admin}
  hfToken: {name: keys, key: hub}
  tenantSecret: {name: tenants, key: secret}
  tenantGroups: {name: tenants, key: groups}
  tenantSigningKey: {name: tenants, key: signing}
  tenantRevoked: {name: tenants, key: revoked}
  probeApiKey: {name: probe, key: first}
  probeApiKey2: {name: probe, key: second}
workers:
  args:
    max-total-tokens: 20000000
    trust-remote-code: true
    bucket-time-to-first-token: [0.5, 2]
    json-model-override-args: {sliding_window: 2097152}
  env:
    BYTES: 4294967296
    SGLANG_HOST_IP: {fieldRef: {fieldPath: status.hostIP}}
  resources:
    limits: {nvidia.com/gpu: 8, rdma/ib: 1}
    claims: [{name: links}]
  resourceClaims: [{name: links, resourceClaimTemplateName: links}]
  hostNetwork: true
  hostIPC: true
  securityContext: {capabilities: {add: [IPC_LOCK]}}
  podSecurityContext: {fsGroup: 1000}
  podLabels: {team: made-up}
  podAnnotations: {note: made-up}
  volumes: [{name: models, persistentVolumeClaim: {claimName: models}}]
  volumeMounts: [{name: models, mountPath: /models}]
  initContainers: [{name: fetch, image: made-up}]
  sidecars: [{name: logs, image: made-up, volumeMounts: [{name: models, mountPath: /models}]}]
  annotations: {leaderworkerset.sigs.k8s.io/exclusive-topology: rack}
  nodeSelector: {pool: gpu}
  tolerations: [{key: nvidia.com/gpu, operator: Exists}]
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms: [{matchExpressions: [{key: rack, operator: Exists}]}]
  topologySpreadConstraints:
    - {maxSkew: 1, topologyKey: rack, whenUnsatisfiable: ScheduleAnyway, labelSelector: {matchLabels: {team: made-up}}}
  schedulerName: gang
  serviceAccountName: default
prefill:
  nodes: 2
  args: {tp-size: 16}
decode:
  replicas: 0
  image: {tag: "sha256:0000000000000000000000000000000000000000000000000000000000000000"}
  guard: {scrub: false, checks: {skip: observe}}
  args: {trust-remote-code: false}
  tolerations: []
  rollingUpdate: {maxSurge: 25%}
  disruptionBudget: {maxUnavailable: 10%}
router:
  podLabels: {team: made-up}
  podAnnotations: {note: made-up}
  nodeSelector: {pool: cpu}
  volumes: [{name: scratch, emptyDir: {}}]
  volumeMounts: [{name: scratch, mountPath: /tmp}]
  service: {type: LoadBalancer, annotations: {note: made-up}}
drainSeconds: 600
networkPolicy:
  clients: [{ipBlock: {cidr: 192.0.2.0/24}}]
monitoring:
  podMonitor: {enabled: true, labels: {release: prometheus}}
  rules: {enabled: true, labels: {release: prometheus}}
  dashboards: {enabled: true}
drill:
  enabled: true
  args: {pairs: few}
probe:
  enabled: true
  args: {json: true}
