# An admin's class of fixed-size MPS shares. Claims from any namespace may share one daemon.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata: {name: small-gpu}
spec:
  selectors:
  - cel:
      expression: device.driver == "gpu.aliquot.dev"
  config:
  - opaque:
      driver: gpu.aliquot.dev
      parameters:
        apiVersion: aliquot.dev/v1alpha1
        kind: GpuConfig
        memory: 4Gi
        compute: 10
        sharing:
          strategy: MPS
          # A daemon's clients share each other's faults, so they must trust each other.
          mpsConfig: {scope: Cluster}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: device-class}
spec:
  spec:
    devices:
      requests:
      - name: gpu
        exactly: {deviceClassName: small-gpu}
---
apiVersion: v1
kind: Pod
metadata: {name: device-class}
spec:
  resourceClaims:
  - {name: gpu, resourceClaimTemplateName: device-class}
  containers:
  - name: main
    image: ubuntu:24.04
    command: [sh, -c, "trap exit TERM; nvidia-smi -L; sleep infinity & wait"]
    resources:
      claims: [{name: gpu}]
