# Two GPUs of any one model.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: constraints}
spec:
  spec:
    devices:
      requests:
      - name: gpu
        exactly: {deviceClassName: gpu.aliquot.dev, count: 2}
      constraints:
      - matchAttribute: gpu.aliquot.dev/productName
---
apiVersion: v1
kind: Pod
metadata: {name: constraints}
spec:
  resourceClaims:
  - {name: gpu, resourceClaimTemplateName: constraints}
  containers:
  - name: main
    image: ubuntu:24.04
    command: [sh, -c, "trap exit TERM; nvidia-smi -L; sleep infinity & wait"]
    resources:
      claims: [{name: gpu}]
