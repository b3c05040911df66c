# An MPS share for a pod that meets the "restricted" Pod Security Standard, with a read-only root.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: non-root}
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
            sharing: {strategy: MPS}
---
apiVersion: v1
kind: Pod
metadata: {name: non-root}
spec:
  resourceClaims:
  - {name: gpu, resourceClaimTemplateName: non-root}
  securityContext:
    runAsNonRoot: true
    # The MPS server serves this user. Before driver 570, set it even if the image names one.
    runAsUser: 1000
    seccompProfile: {type: RuntimeDefault}
  containers:
  - name: main
    image: ubuntu:24.04
    command: [sh, -c, "trap exit TERM; nvidia-smi -L; sleep infinity & wait"]
    resources:
      claims: [{name: gpu}]
    securityContext:
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
      readOnlyRootFilesystem: true
