apiVersion: apps/v1
kind: Deployment
metadata: {name: serve}
spec:
  selector: {matchLabels: {app: serve}}
  template:
    metadata:
      labels: {app: serve}
      annotations: {nvidia.com/use-gputype: "A100, H100"}
    spec:
      schedulerName: hami-scheduler
      runtimeClassName: nvidia
      nodeSelector: {gpu: "on"}
      containers:
      - name: main
        image: cuda-app
        command: [cuda-probe, --hold]
        env:
        - {name: CUDA_DISABLE_CONTROL, value: "true"}
        - {name: LD_PRELOAD, value: /usr/local/vgpu/libvgpu.so}
        resources:
          limits: {nvidia.com/gpu: 2, nvidia.com/gpumem: 3k, nvidia.com/gpucores: 30}
