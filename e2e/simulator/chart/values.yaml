# Each node's GPUs, such as H100:2,T4:1. The models are H100, A100-40 and T4. With --set, write a
# comma as `\,`.
gpus: H100:8
driverVersion: 580.95.05
image: localhost/aliquot-simulator:dev
nodeSelector: {kubernetes.io/os: linux}
