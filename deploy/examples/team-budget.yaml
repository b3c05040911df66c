# The pods of the namespace that this is applied in may hold 32Gi of GPU memory in all.
apiVersion: aliquot.dev/v1alpha1
kind: GpuBudget
metadata: {name: total}
spec:
  limits: {memory: 32Gi}
