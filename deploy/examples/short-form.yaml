# Two pods with 10Gi and a quarter of a GPU's compute each. There is no claim to write.
apiVersion: apps/v1
kind: Deployment
metadata: {name: short-form}
spec:
  replicas: 2
  selector:
    matchLabels: {app: short-form}
  template:
    metadata:
      labels: {app: short-form}
    spec:
      containers:
      - name: main
        image: ubuntu:24.04
        command: [sh, -c, "trap exit TERM; nvidia-smi -L; sleep infinity & wait"]
        resources:
          limits:
            aliquot.dev/gpu-memory: 10Gi
            aliquot.dev/gpu-compute: "25"
---
# One GPU of a class, which stands in place of aliquot.dev/gpu, and of that a share under MPS.
# kubectl aliquot catalog lists the classes.
apiVersion: v1
kind: Pod
metadata:
  name: short-form-mps
  annotations: {aliquot.dev/strategy: MPS}
spec:
  containers:
  - name: main
    image: ubuntu:24.04
    command: [sh, -c, "trap exit TERM; nvidia-smi -L; sleep infinity & wait"]
    resources:
      limits:
        deviceclass.resource.kubernetes.io/gpu.aliquot.dev: "1"
        aliquot.dev/gpu-memory: 4Gi
