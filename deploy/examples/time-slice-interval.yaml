# Long time slices mean fewer context switches. Only claims with the same interval share a GPU.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: time-slice-interval}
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
            sharing:
              strategy: TimeSlicing
              timeSlicingConfig: {interval: Long}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: time-slice-interval}
spec:
  replicas: 2
  selector:
    matchLabels: {app: time-slice-interval}
  template:
    metadata:
      labels: {app: time-slice-interval}
    spec:
      resourceClaims:
      - {name: gpu, resourceClaimTemplateName: time-slice-interval}
      containers:
      - name: main
        image: ubuntu:24.04
        command: [sh, -c, "trap exit TERM; nvidia-smi -L; sleep infinity & wait"]
        resources:
          claims: [{name: gpu}]
