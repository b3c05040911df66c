{{- if .Values.admission.enabled }}
apiVersion: v1
kind: Service
metadata:
  name: aliquot-webhook
  namespace: {{ quote .Release.Namespace }}
spec:
  selector: {{ include "aliquot.labels" "controller" }}
  ports:
  - {name: https, port: 443, targetPort: webhook}
---
# The controller fills it in. It is here so that it goes with the release.
apiVersion: v1
kind: Secret
metadata:
  name: aliquot-webhook
  namespace: {{ quote .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: aliquot-webhook
  namespace: {{ quote .Release.Namespace }}
rules:
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [aliquot-webhook]
  verbs: [get, list, watch, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: aliquot-webhook
rules:
- apiGroups: [admissionregistration.k8s.io]
  resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
  resourceNames: [aliquot-webhook, zz-aliquot-webhook]
  verbs: [get, list, watch, patch]
- apiGroups: [""]
  resources: [limitranges]
  verbs: [list, watch]
{{- include "aliquot.bindings" (dict "name" "aliquot-webhook" "account" "aliquot-controller" "root" .) }}
{{- end }}
