# A Job in the queue `gpus` for each way of asking. Kueue suspends each until its quota has room.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata: {name: gpu-10gb}
spec:
  extendedResourceName: example.com/gpu-10gb
  selectors:
  - cel:
      expression: device.driver == "gpu.aliquot.dev"
  config:
  - opaque:
      driver: gpu.aliquot.dev
      parameters: {apiVersion: aliquot.dev/v1alpha1, kind: GpuConfig, memory: 10Gi}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: queued}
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
            # Kueue would not admit the Job with this in the request.
            selectors:
            - cel:
                expression: device.attributes["gpu.aliquot.dev"].brand != "GeForce"
---
# It counts as 1 of aliquot.dev/gpu.
apiVersion: batch/v1
kind: Job
metadata:
  name: claim
  labels: {kueue.x-k8s.io/queue-name: gpus}
spec:
  template:
    spec:
      restartPolicy: Never
      resourceClaims:
      - {name: gpu, resourceClaimTemplateName: queued}
      containers:
      - name: main
        image: ubuntu:24.04
        command: [sh, -c, "trap exit TERM; nvidia-smi -L; sleep 60 & wait"]
        resources:
          claims: [{name: gpu}]
---
# It counts as 1 of example.com/gpu-10gb.
apiVersion: batch/v1
kind: Job
metadata:
  name: class
  labels: {kueue.x-k8s.io/queue-name: gpus}
spec:
  template:
    spec:
      restartPolicy: Never
      containers:
      - name: main
        image: ubuntu:24.04
        command: [sh, -c, "trap exit TERM; nvidia-smi -L; sleep 60 & wait"]
        resources:
          limits: {example.com/gpu-10gb: 1}
---
# It counts as 2 of aliquot.dev/gpu, 20Gi of memory and 50 of compute.
apiVersion: batch/v1
kind: Job
metadata:
  name: short-form
  labels: {kueue.x-k8s.io/queue-name: gpus}
spec:
  template:
    spec:
      restartPolicy: Never
      containers:
      - name: main
        image: ubuntu:24.04
        command: [sh, -c, "trap exit TERM; nvidia-smi -L; sleep 60 & wait"]
        resources:
          limits: {aliquot.dev/gpu: 2, aliquot.dev/gpu-memory: 10Gi, aliquot.dev/gpu-compute: 25}
---
# It counts as 1 of aliquot.dev/gpu, 3000Mi of memory and 30 of compute.
apiVersion: batch/v1
kind: Job
metadata:
  name: dialect
  labels: {kueue.x-k8s.io/queue-name: gpus}
spec:
  template:
    metadata:
      labels: {aliquot.dev/dialect: hami}
    spec:
      restartPolicy: Never
      containers:
      - name: main
        image: ubuntu:24.04
        command: [sh, -c, "trap exit TERM; nvidia-smi -L; sleep 60 & wait"]
        resources:
          limits: {nvidia.com/gpu: 1, nvidia.com/gpumem: 3000, nvidia.com/gpucores: 30}
