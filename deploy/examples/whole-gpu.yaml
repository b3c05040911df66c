# One pod with a GPU to itself.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: whole-gpu}
spec:
  spec:
    devices:
      requests:
      - name: gpu
        exactly: {deviceClassName: gpu.aliquot.dev}
---
apiVersion: v1
kind: Pod
metadata: {name: whole-gpu}
spec:
  resourceClaims:
  - {name: gpu, resourceClaimTemplateName: whole-gpu}
  containers:
  - name: main
    image: ubuntu:24.04
    command: [sh, -c, "trap exit TERM; nvidia-smi -L; sleep infinity & wait"]
    resources:
      claims: [{name: gpu}]
