{{- define "aliquot.image" -}}
{{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) }}
{{- end }}

{{/* The labels that select one component's pods. Takes the component's name. */}}
{{- define "aliquot.labels" -}}
{"app.kubernetes.io/name": "aliquot", "app.kubernetes.io/component": {{ quote . }}}
{{- end }}

{{/* A component's ServiceAccount, bound to the Role and ClusterRole of the same name. */}}
{{- define "aliquot.account" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .name }}
  namespace: {{ quote .root.Release.Namespace }}
{{- include "aliquot.pullSecrets" .root }}
{{- include "aliquot.bindings" (dict "name" .name "account" .name "root" .root) }}
{{- end }}

{{/* Binds the Role and the ClusterRole of one name to an account. */}}
{{- define "aliquot.bindings" -}}
{{- range $kind := list "Role" "ClusterRole" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $.name }}
  {{- if eq $kind "Role" }}
  namespace: {{ quote $.root.Release.Namespace }}
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $.name }}}
subjects:
- {kind: ServiceAccount, name: {{ $.account }}, namespace: {{ quote $.root.Release.Namespace }}}
{{- end }}
{{- end }}

{{/* Set on ServiceAccounts, so that the MPS daemons' pods get them too. */}}
{{- define "aliquot.pullSecrets" -}}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
{{- range . }}
- name: {{ quote . }}
{{- end }}
{{- end }}
{{- end }}

{{/* The securityContext of a container that only talks to the API server. */}}
{{- define "aliquot.unprivileged" -}}
runAsNonRoot: true
runAsUser: 65532
readOnlyRootFilesystem: true
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}
