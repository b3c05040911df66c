# The quotas that configuration.yaml counts, and the queue `gpus` in the namespace that this is applied to.
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata: {name: aliquot}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ClusterQueue
metadata: {name: gpus}
spec:
  namespaceSelector: {}
  resourceGroups:
  - coveredResources: [cpu, memory, aliquot.dev/gpu, aliquot.dev/gpu-memory, aliquot.dev/gpu-compute, example.com/gpu-10gb]
    flavors:
    - name: aliquot
      resources:
      - {name: cpu, nominalQuota: 64}
      - {name: memory, nominalQuota: 512Gi}
      # Whole GPUs and shares, one for each.
      - {name: aliquot.dev/gpu, nominalQuota: 8}
      # Of the shares that are written as limits. 100 is one GPU's compute.
      - {name: aliquot.dev/gpu-memory, nominalQuota: 320Gi}
      - {name: aliquot.dev/gpu-compute, nominalQuota: 400}
      - {name: example.com/gpu-10gb, nominalQuota: 7}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: LocalQueue
metadata: {name: gpus}
spec: {clusterQueue: gpus}
