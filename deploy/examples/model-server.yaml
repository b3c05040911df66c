# Three replicas side by side under MPS. The template gives each its own 10Gi and a quarter of the compute.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: model-server}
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
            memory: 10Gi
            compute: 25
            sharing: {strategy: MPS}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: model-server}
spec:
  replicas: 3
  # Stops an old pod before its successor starts, so that an update needs no spare GPU or budget.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: model-server}
  template:
    metadata:
      labels: {app: model-server}
    spec:
      resourceClaims:
      - {name: gpu, resourceClaimTemplateName: model-server}
      containers:
      - name: main
        image: ubuntu:24.04
        command: [sh, -c, "trap exit TERM; nvidia-smi -L; sleep infinity & wait"]
        resources:
          claims: [{name: gpu}] # Without this, the container sees no GPU.
