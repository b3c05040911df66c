# One claim with two requests: half of each of two GPUs for one container, and 2Gi for another.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: several-gpus}
spec:
  spec:
    devices:
      requests:
      - name: train
        exactly: {deviceClassName: gpu.aliquot.dev, count: 2}
      - name: evaluate
        exactly: {deviceClassName: gpu.aliquot.dev}
      config:
      - requests: [train]
        opaque:
          driver: gpu.aliquot.dev
          parameters: {apiVersion: aliquot.dev/v1alpha1, kind: GpuConfig, memory: 50%}
      - requests: [evaluate]
        opaque:
          driver: gpu.aliquot.dev
          parameters: {apiVersion: aliquot.dev/v1alpha1, kind: GpuConfig, memory: 2Gi}
---
apiVersion: v1
kind: Pod
metadata: {name: several-gpus}
spec:
  resourceClaims:
  - {name: gpus, resourceClaimTemplateName: several-gpus}
  containers:
  - name: train
    image: ubuntu:24.04
    command: [sh, -c, "trap exit TERM; nvidia-smi -L; sleep infinity & wait"]
    resources:
      claims: [{name: gpus, request: train}]
  - name: evaluate
    image: ubuntu:24.04
    command: [sh, -c, "trap exit TERM; nvidia-smi -L; sleep infinity & wait"]
    resources:
      claims: [{name: gpus, request: evaluate}]
