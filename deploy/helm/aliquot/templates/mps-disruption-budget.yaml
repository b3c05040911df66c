# A drain must not take a daemon from its clients. The plugin removes it when the last has gone.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: aliquot-mps-daemon
  namespace: {{ quote .Release.Namespace }}
spec:
  maxUnavailable: 0
  selector:
    matchExpressions:
    - {key: aliquot.dev/mps-daemon, operator: Exists}
    # The controller sets this once the only clients left are those that a drain does not evict.
    - {key: aliquot.dev/drainable, operator: DoesNotExist}
