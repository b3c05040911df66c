# Half of a B200 if one has room, and otherwise any whole GPU.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: alternatives}
spec:
  spec:
    devices:
      requests:
      - name: gpu
        firstAvailable:
        - name: half-b200
          deviceClassName: gpu.aliquot.dev
          selectors:
          - cel:
              expression: device.attributes["gpu.aliquot.dev"].productName.contains("B200")
        - name: any
          deviceClassName: gpu.aliquot.dev
      config:
      - requests: [gpu/half-b200]
        opaque:
          driver: gpu.aliquot.dev
          parameters: {apiVersion: aliquot.dev/v1alpha1, kind: GpuConfig, compute: 50}
---
apiVersion: v1
kind: Pod
metadata: {name: alternatives}
spec:
  resourceClaims:
  - {name: gpu, resourceClaimTemplateName: alternatives}
  containers:
  - name: main
    image: ubuntu:24.04
    command: [sh, -c, "trap exit TERM; nvidia-smi -L; sleep infinity & wait"]
    resources:
      claims: [{name: gpu}]
