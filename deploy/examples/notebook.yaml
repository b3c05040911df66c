# A pod with 4Gi of a GPU, which it sees as the whole card. There is no claim to write.
apiVersion: v1
kind: Pod
metadata: {name: notebook}
spec:
  containers:
  - name: main
    image: ubuntu:24.04
    command: [sh, -c, "trap exit TERM; nvidia-smi -L; sleep infinity & wait"]
    resources:
      limits: {aliquot.dev/gpu-memory: 4Gi}
