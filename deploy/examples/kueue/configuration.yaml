# Add `resources` to Kueue's own configuration, and restart Kueue. It turns every way of asking for
# Aliquot's GPUs into the quotas of queues.yaml. docs/kueue.md says what each of them counts.
apiVersion: config.kueue.x-k8s.io/v1beta2
kind: Configuration
resources:
  # Kueue admits a claim only for a class that is listed here.
  deviceClassMappings:
  - name: aliquot.dev/gpu
    deviceClassNames: [gpu.aliquot.dev, small-gpu]
  # A class that has an extendedResourceName gets a quota of that name.
  - name: example.com/gpu-10gb
    deviceClassNames: [gpu-10gb]

  # These hold for all of Kueue's queues, so leave out the dialects that you do not use.
  # 810Mi is 1% of an 80 GB card.
  transformations:
  # The short form. Its count, aliquot.dev/gpu, is a quota as it is.
  - {input: aliquot.dev/gpu-memory, strategy: Replace, multiplyBy: aliquot.dev/gpu, outputs: {aliquot.dev/gpu-memory: 1}}
  - {input: aliquot.dev/gpu-memory-percentage, strategy: Replace, multiplyBy: aliquot.dev/gpu, outputs: {aliquot.dev/gpu-memory: 810Mi}}
  - {input: aliquot.dev/gpu-compute, strategy: Replace, multiplyBy: aliquot.dev/gpu, outputs: {aliquot.dev/gpu-compute: 1}}
  - {input: aliquot.dev/gpu-max-memory, strategy: Replace}

  # Each class, as a limit.
  - {input: deviceclass.resource.kubernetes.io/gpu.aliquot.dev, strategy: Replace, outputs: {aliquot.dev/gpu: 1}}
  - {input: deviceclass.resource.kubernetes.io/small-gpu, strategy: Replace, outputs: {aliquot.dev/gpu: 1}}
  - {input: deviceclass.resource.kubernetes.io/gpu-10gb, strategy: Replace, outputs: {example.com/gpu-10gb: 1}}

  # hami and nvidia
  - {input: nvidia.com/gpu, strategy: Replace, outputs: {aliquot.dev/gpu: 1}}

  # hami
  - {input: nvidia.com/gpumem, strategy: Replace, multiplyBy: nvidia.com/gpu, outputs: {aliquot.dev/gpu-memory: 1Mi}}
  - {input: nvidia.com/gpumem-percentage, strategy: Replace, multiplyBy: nvidia.com/gpu, outputs: {aliquot.dev/gpu-memory: 810Mi}}
  - {input: nvidia.com/gpucores, strategy: Replace, multiplyBy: nvidia.com/gpu, outputs: {aliquot.dev/gpu-compute: 1}}
  - {input: nvidia.com/priority, strategy: Replace}

  # nvidia, with the MIG profiles of an 80 GB card.
  - {input: nvidia.com/gpu.shared, strategy: Replace, outputs: {aliquot.dev/gpu: 1}}
  - {input: nvidia.com/mig-1g.10gb, strategy: Replace, outputs: {aliquot.dev/gpu: 1, aliquot.dev/gpu-memory: 10Gi}}
  - {input: nvidia.com/mig-1g.10gb.me, strategy: Replace, outputs: {aliquot.dev/gpu: 1, aliquot.dev/gpu-memory: 10Gi}}
  - {input: nvidia.com/mig-1g.20gb, strategy: Replace, outputs: {aliquot.dev/gpu: 1, aliquot.dev/gpu-memory: 20Gi}}
  - {input: nvidia.com/mig-2g.20gb, strategy: Replace, outputs: {aliquot.dev/gpu: 1, aliquot.dev/gpu-memory: 20Gi}}
  - {input: nvidia.com/mig-3g.40gb, strategy: Replace, outputs: {aliquot.dev/gpu: 1, aliquot.dev/gpu-memory: 40Gi}}
  - {input: nvidia.com/mig-4g.40gb, strategy: Replace, outputs: {aliquot.dev/gpu: 1, aliquot.dev/gpu-memory: 40Gi}}
  - {input: nvidia.com/mig-7g.80gb, strategy: Replace, outputs: {aliquot.dev/gpu: 1, aliquot.dev/gpu-memory: 80Gi}}

  # volcano
  - {input: volcano.sh/vgpu-number, strategy: Replace, outputs: {aliquot.dev/gpu: 1}}
  - {input: volcano.sh/vgpu-memory, strategy: Replace, multiplyBy: volcano.sh/vgpu-number, outputs: {aliquot.dev/gpu-memory: 1Mi}}
  - {input: volcano.sh/vgpu-memory-percentage, strategy: Replace, multiplyBy: volcano.sh/vgpu-number, outputs: {aliquot.dev/gpu-memory: 810Mi}}
  - {input: volcano.sh/vgpu-cores, strategy: Replace, multiplyBy: volcano.sh/vgpu-number, outputs: {aliquot.dev/gpu-compute: 1}}

  # gpushare. Its pods have one GPU each, and Kueue rounds these thousandths up to that.
  - {input: aliyun.com/gpu-mem, strategy: Replace, outputs: {aliquot.dev/gpu: 1m, aliquot.dev/gpu-memory: 1Gi}}

  # nvshare
  - {input: nvshare.com/gpu, strategy: Replace, outputs: {aliquot.dev/gpu: 1}}
