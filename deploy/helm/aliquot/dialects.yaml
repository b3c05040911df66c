# The resource names and annotations that become claims. The chart's value `dialects` is merged into
# this, and docs/admission.md explains the fields. kubectl-aliquot is built with this file.

# The short form, which is always on.
aliquot:
  count: aliquot.dev/gpu
  memory: aliquot.dev/gpu-memory
  memoryPercentage: aliquot.dev/gpu-memory-percentage
  maxMemory: aliquot.dev/gpu-max-memory
  compute: aliquot.dev/gpu-compute
  strategy: aliquot.dev/strategy

hami:
  count: nvidia.com/gpu
  memory: nvidia.com/gpumem
  # 1Mi times HAMi's memoryFactor.
  memoryUnit: 1Mi
  memoryPercentage: nvidia.com/gpumem-percentage
  whenBoth: Memory
  defaultMemory: 100%
  compute: nvidia.com/gpucores
  clampCompute: true
  ignored: [nvidia.com/priority]
  schedulers: [hami-scheduler]
  useModels: nvidia.com/use-gputype
  avoidModels: nvidia.com/nouse-gputype
  useUuids: nvidia.com/use-gpuuuid
  avoidUuids: nvidia.com/nouse-gpuuuid
  sameNumaNode: nvidia.com/numa-bind
  settings:
    hami.io/node-scheduler-policy:
      binpack: {placement: {node: Binpack}}
      spread: {placement: {node: Spread}}
    hami.io/gpu-scheduler-policy:
      binpack: {placement: {gpu: Binpack}}
      spread: {placement: {gpu: Spread}}
    hami.io/device-scoring-weights: {}
    nvidia.com/vgpu-mode:
      hami-core: {}
      mig: {mig: {}}
      mps: {sharing: {strategy: MPS}}

volcano:
  count: volcano.sh/vgpu-number
  memory: volcano.sh/vgpu-memory
  # 1Mi times the device plugin's gpuMemoryFactor.
  memoryUnit: 1Mi
  memoryPercentage: volcano.sh/vgpu-memory-percentage
  # Memory, for Volcano 1.9.
  whenBoth: Percentage
  defaultMemory: 100%
  compute: volcano.sh/vgpu-cores
  clampCompute: true
  schedulers: [volcano]
  useModels: nvidia.com/use-gputype
  avoidModels: nvidia.com/nouse-gputype
  useSilencesAvoid: true
  useUuids: volcano.sh/vgpu-use-gpuuuid
  avoidUuids: volcano.sh/vgpu-nouse-gpuuuid
  settings:
    volcano.sh/vgpu-podgroup-policy:
      spread: {placement: {gpu: Spread}}
    volcano.sh/vgpu-mode:
      hami-core: {}
      mig: {mig: {}}

gpushare:
  memory: aliyun.com/gpu-mem
  # 1Mi, if its device plugin ran with --memory-unit=MiB.
  memoryUnit: 1Gi
  oneGpu: true
  variables:
    ALIYUN_COM_GPU_MEM_IDX: GpuIndex
    ALIYUN_COM_GPU_MEM_POD: PodMemory
    ALIYUN_COM_GPU_MEM_CONTAINER: ContainerMemory
    # Programs take _CONTAINER / _DEV of the total that CUDA reports, and that total is the share.
    ALIYUN_COM_GPU_MEM_DEV: ContainerMemory

nvshare:
  count: nvshare.com/gpu
  config: {memory: 100%, managedMemory: true}

# NVIDIA's device plugin.
nvidia:
  count: nvidia.com/gpu
  migPrefix: nvidia.com/mig-
  # Its name for a GPU's replicas under renameByDefault. It is refused until `replicas` is set to
  # the number in the plugin's config.
  replica: nvidia.com/gpu.shared
