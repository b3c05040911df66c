{{- if or (contains "-gke" .Capabilities.KubeVersion.Version) (hasPrefix "/home/kubernetes/" .Values.driverRoot) }}
# GKE admits pods of critical priority only to a namespace that has a quota for them.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: aliquot-critical-pods
  namespace: {{ quote .Release.Namespace }}
spec:
  hard:
    pods: 1M
  scopeSelector:
    matchExpressions:
    - scopeName: PriorityClass
      operator: In
      values: [system-cluster-critical, system-node-critical]
{{- end }}
