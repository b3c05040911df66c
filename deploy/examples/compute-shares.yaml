# Two time-sliced claims. On one GPU, they get 30% and 70% of its time while both are busy, and either
# gets all of it while the other is idle. Each sees its own memory as the card's: try `nvidia-smi`.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata: {name: small}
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
          compute: 30
---
apiVersion: v1
kind: Pod
metadata: {name: small}
spec:
  resourceClaims:
  - {name: gpu, resourceClaimName: small}
  containers:
  - name: main
    image: ubuntu:24.04
    command: [sh, -c, "trap exit TERM; nvidia-smi -L; sleep infinity & wait"]
    resources:
      claims: [{name: gpu}]
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata: {name: large}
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
          memory: 8Gi
          compute: 70
---
apiVersion: v1
kind: Pod
metadata: {name: large}
spec:
  resourceClaims:
  - {name: gpu, resourceClaimName: large}
  containers:
  - name: main
    image: ubuntu:24.04
    command: [sh, -c, "trap exit TERM; nvidia-smi -L; sleep infinity & wait"]
    resources:
      claims: [{name: gpu}]
