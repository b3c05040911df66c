{{- with .Values.monitoring.podMonitor }}
{{- if .enabled }}
---
# A PodMonitor takes a token only from a Secret in its own namespace. Kubernetes fills this one in.
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: aliquot-metrics-reader
  namespace: {{ quote $.Release.Namespace }}
  annotations:
    kubernetes.io/service-account.name: aliquot-metrics-reader
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: aliquot
  namespace: {{ quote $.Release.Namespace }}
  labels: {{ toJson .labels }}
spec:
  selector:
    matchExpressions:
    - {key: app.kubernetes.io/name, operator: In, values: [aliquot]}
    - {key: app.kubernetes.io/component, operator: In, values: [controller, kubelet-plugin]}
  podMetricsEndpoints:
  - port: http
    scheme: https
    path: /metrics/aliquot
    # Each pod signs its own certificate.
    tlsConfig: {insecureSkipVerify: true}
    authorization:
      credentials: {name: aliquot-metrics-reader, key: token}
    interval: {{ quote .interval }}
    # So that a claim's `namespace` and `pod` stay the tenant's.
    honorLabels: true
    relabelings:
    - sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
      targetLabel: job
      replacement: aliquot-$1
    - sourceLabels: [__meta_kubernetes_pod_node_name]
      targetLabel: node
{{- end }}
{{- end }}
{{- with .Values.monitoring.alerts }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: aliquot
  namespace: {{ quote $.Release.Namespace }}
  labels: {{ toJson .labels }}
spec: {{- $.Files.Get "files/alerts.yaml" | trim | nindent 2 }}
{{- end }}
{{- end }}
{{- with .Values.monitoring.dashboard }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: aliquot-dashboard
  namespace: {{ .namespace | default $.Release.Namespace | quote }}
  labels: {{ toJson .labels }}
data:
  aliquot.json: | {{- $.Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
{{- end }}
