# Each replica gets 4Gi and a quarter of the compute. They run side by side, under one MPS daemon.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: mps-shares}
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
            compute: 25
            sharing: {strategy: MPS}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: mps-shares}
spec:
  replicas: 2
  selector:
    matchLabels: {app: mps-shares}
  template:
    metadata:
      labels: {app: mps-shares}
    spec:
      resourceClaims:
      - {name: gpu, resourceClaimTemplateName: mps-shares}
      containers:
      - name: main
        image: ubuntu:24.04
        command: [sh, -c, "trap exit TERM; nvidia-smi -L; sleep infinity & wait"]
        resources:
          claims: [{name: gpu}]
