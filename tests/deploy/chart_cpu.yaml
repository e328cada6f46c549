# The chart on a CPU, with the lab's two-layer model. The tests add its path, the ports and the roles.
model:
  name: lab
  contextLength: 1024
  pageSize: 16

listenAddress: $(POD_IP)

workers:
  resources:
    limits:
      nvidia.com/gpu: 0
  env:
    MC_TCP_BIND_ADDRESS: $(POD_IP)
  args:
    device: cpu
    dtype: float32
    attention-backend: torch_native
    sampling-backend: pytorch
    mem-fraction-static: 0.5
    max-total-tokens: 1408
    sleep-on-idle: true
    disable-custom-all-reduce: true
    disable-overlap-schedule: true
