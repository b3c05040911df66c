# A share on the fullest node that has room, and there on the emptiest GPU.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: placement}
spec:
  spec:
    devices:
      requests:
      - name: gpu
        exactly: {deviceClassName: gpu.aliquot.dev}
      config:
      - opaque:
          driver: gpu.aliquot.dev
          parameters:
            apiVersion: aliquot.dev/v1alpha1
            kind: GpuConfig
            memory: 4Gi
            placement: {node: Binpack, gpu: Spread}
---
apiVersion: v1
kind: Pod
metadata: {name: placement}
spec:
  resourceClaims:
  - {name: gpu, resourceClaimTemplateName: placement}
  containers:
  - name: main
    image: ubuntu:24.04
    command: [sh, -c, "trap exit TERM; nvidia-smi -L; sleep infinity & wait"]
    resources:
      claims: [{name: gpu}]
