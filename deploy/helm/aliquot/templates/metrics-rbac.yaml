# The controller and the plugins ask the API server who their callers are, and what those may get.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: aliquot-auth-delegator
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:auth-delegator"}
subjects:
{{- range list "aliquot-controller" "aliquot-kubelet-plugin" }}
- {kind: ServiceAccount, name: {{ . }}, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
{{- /* Tokens of these accounts are sent to every GPU node, so they open only Aliquot's own paths. */}}
{{- range $name, $paths := dict "aliquot-metrics-reader" (list "/metrics/aliquot") "aliquot-cli" (list "/usage" "/checks/*") }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ quote $.Release.Namespace }}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
rules:
- nonResourceURLs: {{ toJson $paths }}
  verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
- {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
