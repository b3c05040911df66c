# One claim for a whole GPU under MPS. Every replica names it, and the limits apply to each process.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata: {name: mps-whole-gpu}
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
          sharing:
            strategy: MPS
            mpsConfig:
              defaultActiveThreadPercentage: 50
              defaultPinnedDeviceMemoryLimit: 6Gi
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: mps-whole-gpu}
spec:
  replicas: 2
  selector:
    matchLabels: {app: mps-whole-gpu}
  template:
    metadata:
      labels: {app: mps-whole-gpu}
    spec:
      resourceClaims:
      - {name: gpu, resourceClaimName: mps-whole-gpu}
      containers:
      - name: main
        image: ubuntu:24.04
        command: [sh, -c, "trap exit TERM; nvidia-smi -L; sleep infinity & wait"]
        resources:
          claims: [{name: gpu}]
