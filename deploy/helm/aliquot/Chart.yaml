apiVersion: v2
name: aliquot
description: A DRA driver that lets pods share NVIDIA GPUs
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.34.0-0"
