{{ include "aliquot.account" (dict "name" "aliquot-controller" "root" .) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: aliquot-controller
rules:
- apiGroups: [""]
  resources: [namespaces, nodes, persistentvolumeclaims, persistentvolumes, resourcequotas]
  verbs: [list, watch]
# These three are for node autoscalers. controller-policies.yaml narrows the writes.
- apiGroups: [""]
  resources: [nodes]
  verbs: [patch]
- apiGroups: [resource.k8s.io]
  resources: [resourceslices]
  verbs: [create, delete]
- apiGroups: [resource.k8s.io]
  resources: [deviceclasses]
  resourceNames: [gpu.aliquot.dev]
  verbs: [get]
# An annotation wakes the kubelet for a pod that was bound before its claim was allocated.
- apiGroups: [""]
  resources: [pods]
  verbs: [list, watch, patch]
- apiGroups: [""]
  resources: [pods/status]
  verbs: [patch]
- apiGroups: [""]
  resources: [pods/eviction]
  verbs: [create]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [list, watch]
- apiGroups: [events.k8s.io]
  resources: [events]
  verbs: [create, patch]
- apiGroups: [resource.k8s.io]
  resources: [deviceclasses, devicetaintrules, resourceslices]
  verbs: [list, watch]
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims]
  verbs: [get, list, watch, create, patch]
# From Kubernetes 1.36, writing an allocation needs the second as well.
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims/status, resourceclaims/binding]
  verbs: [patch]
# From Kubernetes 1.36, recording a resize in a claim's status.devices needs this.
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims/driver]
  resourceNames: [gpu.aliquot.dev]
  verbs: ["arbitrary-node:patch"]
- apiGroups: [aliquot.dev]
  resources: [aliquotconfigs]
  verbs: [list, watch]
- apiGroups: [aliquot.dev]
  resources: [nodeallocationstates]
  verbs: [list, watch, create, patch]
- apiGroups: [aliquot.dev]
  resources: [gpubudgets]
  verbs: [list, watch]
- apiGroups: [aliquot.dev]
  resources: [gpubudgets/status]
  verbs: [patch]
- apiGroups: [aliquot.dev]
  resources: [gpuallowances, gpucatalogs]
  verbs: [list, watch, create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: aliquot-controller
  namespace: {{ quote .Release.Namespace }}
rules:
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [aliquot-controller]
  verbs: [get, list, watch, patch]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  resourceNames: [aliquot-mps-daemon]
  verbs: [delete]
# RBAC cannot narrow these by name.
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [create]
