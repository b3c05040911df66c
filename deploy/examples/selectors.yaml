# A GPU with at least 12Gi of memory and compute capability 7.5 or later.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: selectors}
spec:
  spec:
    devices:
      requests:
      - name: gpu
        exactly:
          deviceClassName: gpu.aliquot.dev
          selectors:
          - cel:
              expression: device.capacity["gpu.aliquot.dev"].memory.compareTo(quantity("12Gi")) >= 0
          - cel:
              expression: |
                cel.bind(gpu, device.attributes["gpu.aliquot.dev"],
                  !gpu.cudaComputeCapability.isLessThan(semver("7.5.0")))
---
apiVersion: v1
kind: Pod
metadata: {name: selectors}
spec:
  resourceClaims:
  - {name: gpu, resourceClaimTemplateName: selectors}
  containers:
  - name: main
    image: ubuntu:24.04
    command: [sh, -c, "trap exit TERM; nvidia-smi -L; sleep infinity & wait"]
    resources:
      claims: [{name: gpu}]
