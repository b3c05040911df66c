# Notebooks that use 4Gi, and now and then need up to 30Gi. Each books 4Gi, which it can always have,
# and borrows the rest while its GPU has room. One that has been idle for two hours gives way to any
# pod that waits. Eight or more of them fit on an 80 GB card, where two shares of 30Gi would.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: elastic-notebook}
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
            maxMemory: 30Gi
            idleTimeout: 2h
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: elastic-notebooks}
spec:
  replicas: 3
  selector:
    matchLabels: {app: elastic-notebooks}
  template:
    metadata:
      labels: {app: elastic-notebooks}
    spec:
      resourceClaims:
      - {name: gpu, resourceClaimTemplateName: elastic-notebook}
      containers:
      - name: main
        image: ubuntu:24.04
        command: [sh, -c, "trap exit TERM; nvidia-smi -L; sleep infinity & wait"]
        resources:
          claims: [{name: gpu}]
