# Two replicas that may each allocate three quarters of a GPU's memory, and yet fit on one. What does
# not fit pages to host RAM, and they take turns on the GPU.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: managed-memory}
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
            memory: 75%
            managedMemory: true
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: managed-memory}
spec:
  replicas: 2
  selector:
    matchLabels: {app: managed-memory}
  template:
    metadata:
      labels: {app: managed-memory}
    spec:
      resourceClaims:
      - {name: gpu, resourceClaimTemplateName: managed-memory}
      containers:
      - name: main
        image: ubuntu:24.04
        command: [sh, -c, "trap exit TERM; nvidia-smi -L; sleep infinity & wait"]
        resources:
          claims: [{name: gpu}]
