apiVersion: v2
name: nvidia-simulator
description: A simulated NVIDIA driver on every node, for tests and demos
version: 0.1.0
