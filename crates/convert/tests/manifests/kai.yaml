apiVersion: v1
kind: Pod
metadata:
  name: notebook
  labels: {kai.scheduler/queue: research}
  annotations: {gpu-fraction: "0.25"}
spec:
  schedulerName: kai-scheduler
  runtimeClassName: nvidia
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
        - matchExpressions:
          - {key: nvidia.com/gpu.present, operator: Exists}
          - {key: nvidia.com/gpu.product, operator: In, values: [NVIDIA-H100-80GB-HBM3]}
  containers:
  - name: main
    image: cuda-app
    command: [cuda-probe, --hold]
