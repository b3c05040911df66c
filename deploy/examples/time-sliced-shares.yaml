# Each replica books a quarter of a GPU's memory, and takes turns on it with the others.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: time-sliced-shares}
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
            memory: 25%
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: time-sliced-shares}
spec:
  replicas: 2
  selector:
    matchLabels: {app: time-sliced-shares}
  template:
    metadata:
      labels: {app: time-sliced-shares}
    spec:
      resourceClaims:
      - {name: gpu, resourceClaimTemplateName: time-sliced-shares}
      containers:
      - name: main
        image: ubuntu:24.04
        command: [sh, -c, "trap exit TERM; nvidia-smi -L; sleep infinity & wait"]
        resources:
          claims: [{name: gpu}]
