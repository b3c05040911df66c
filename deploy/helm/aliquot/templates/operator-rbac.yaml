# For the people who use kubectl aliquot. Nobody is bound to the three operator roles: docs/cli.md.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: aliquot-operator
rules:
- apiGroups: [aliquot.dev]
  resources: ["*"]
  verbs: [get, list, watch]
- apiGroups: [""]
  resources: [events, namespaces, nodes, pods]
  verbs: [get, list]
- apiGroups: [resource.k8s.io]
  resources: [deviceclasses, devicetaintrules, resourceclaims]
  verbs: [get, list]
- apiGroups: [apps]
  resources: [daemonsets, deployments, replicasets]
  verbs: [get, list]
- apiGroups: [admissionregistration.k8s.io]
  resources: [mutatingwebhookconfigurations]
  resourceNames: [aliquot-webhook, zz-aliquot-webhook]
  verbs: [get]
---
# top and doctor ask the plugins and the webhook.
# Across the cluster, this right would reach every pod's ports.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: aliquot-operator
  namespace: {{ quote .Release.Namespace }}
rules:
- apiGroups: [""]
  resources: [pods/proxy, services/proxy]
  verbs: [get]
# The plugins take a short-lived token of this account, so that the user's own goes to no node.
- apiGroups: [""]
  resources: [serviceaccounts/token]
  resourceNames: [aliquot-cli]
  verbs: [create]
---
# Apart, because RBAC cannot narrow it to one annotation.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: aliquot-cordon
rules:
- apiGroups: [""]
  resources: [nodes]
  verbs: [patch]
---
# With this and the Role below, explain can tell any tenant that the controller is down.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: aliquot-leader-reader
rules:
- apiGroups: [resource.k8s.io]
  resources: [deviceclasses]
  resourceNames: [gpu.aliquot.dev]
  verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: aliquot-leader-reader
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: aliquot-leader-reader}
subjects:
- {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:authenticated"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: aliquot-leader-reader
  namespace: {{ quote .Release.Namespace }}
rules:
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [aliquot-controller]
  verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: aliquot-leader-reader
  namespace: {{ quote .Release.Namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: aliquot-leader-reader}
subjects:
- {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:authenticated"}
