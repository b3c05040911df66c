{{- $plugin := .Values.kubeletPlugin -}}
{{- $pluginDir := print $plugin.kubeletRoot "/plugins/gpu.aliquot.dev" -}}
{{- $registryDir := print $plugin.kubeletRoot "/plugins_registry" -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: aliquot-kubelet-plugin
  namespace: {{ quote .Release.Namespace }}
  labels: {{ include "aliquot.labels" "kubelet-plugin" }}
spec:
  selector:
    matchLabels: {{ include "aliquot.labels" "kubelet-plugin" }}
  template:
    metadata:
      labels: {{ include "aliquot.labels" "kubelet-plugin" }}
      {{- with .Values.mps.template }}
      annotations:
        aliquot.dev/mps-template-checksum: {{ sha256sum . | quote }}
      {{- end }}
    spec:
      serviceAccountName: aliquot-kubelet-plugin
      priorityClassName: system-node-critical
      nodeSelector:
        aliquot.dev/enabled: "true"
        kubernetes.io/os: linux
      # Pods with claims cannot terminate without the plugin, whatever the node is tainted with.
      tolerations:
      - operator: Exists
      # NVML lists only the processes that its caller can see.
      hostPID: true
      containers:
      - name: kubelet-plugin
        image: {{ include "aliquot.image" . | quote }}
        imagePullPolicy: {{ quote .Values.image.pullPolicy }}
        command: [aliquot-kubelet-plugin]
        args:
        - {{ print "--namespace=" .Release.Namespace | quote }}
        - {{ print "--image=" (include "aliquot.image" .) | quote }}
        {{- with .Values.driverRoot }}
        - {{ print "--driver-root=" . | quote }}
        {{- end }}
        - {{ print "--kubelet-root=" $plugin.kubeletRoot | quote }}
        - {{ print "--mps-linger-seconds=" (int .Values.mps.lingerSeconds) | quote }}
        - {{ print "--log-level=" .Values.logLevel | quote }}
        - {{ print "--recovery-seconds=" (int .Values.health.recoverySeconds) | quote }}
        {{- range .Values.health.ignoredXids }}
        - {{ print "--ignored-xids=" . | quote }}
        {{- end }}
        {{- range .Values.health.fatalXids }}
        - {{ print "--fatal-xids=" . | quote }}
        {{- end }}
        {{- if .Values.mps.template }}
        - --mps-template=/etc/aliquot/mps-daemon.yaml.hbs
        {{- end }}
        env:
        # glibc would keep a heap for each of the threads that come and go to call the driver.
        - {name: MALLOC_ARENA_MAX, value: "1"}
        - name: NODE_NAME
          valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
        ports:
        - {name: http, containerPort: 9410}
        startupProbe:
          httpGet: {path: /livez, port: http}
          periodSeconds: 1
          # A GPU that is not kept initialised takes NVML seconds to open.
          failureThreshold: 300
        livenessProbe:
          httpGet: {path: /livez, port: http}
          timeoutSeconds: 5
        readinessProbe:
          httpGet: {path: /readyz, port: http}
          periodSeconds: 3
          timeoutSeconds: 3
        resources: {{ toJson $plugin.resources }}
        terminationMessagePolicy: FallbackToLogsOnError
        securityContext:
          privileged: true
        volumeMounts:
        # The whole host, because a driver root may be mounted, or replaced, after the plugin starts.
        - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
        - {name: run, mountPath: /run/aliquot, mountPropagation: Bidirectional}
        - {name: cdi, mountPath: /run/cdi}
        - {name: plugin, mountPath: {{ quote $pluginDir }}}
        - {name: registry, mountPath: {{ quote $registryDir }}}
        {{- if .Values.mps.template }}
        - {name: mps-template, mountPath: /etc/aliquot}
        {{- end }}
      volumes:
      - {name: host, hostPath: {path: /}}
      - {name: run, hostPath: {path: /run/aliquot, type: DirectoryOrCreate}}
      - {name: cdi, hostPath: {path: {{ quote $plugin.cdiDir }}, type: DirectoryOrCreate}}
      - {name: plugin, hostPath: {path: {{ quote $pluginDir }}, type: DirectoryOrCreate}}
      - {name: registry, hostPath: {path: {{ quote $registryDir }}, type: Directory}}
      {{- with .Values.mps.template }}
      - {name: mps-template, configMap: {name: aliquot-mps-template}}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: aliquot-mps-template
  namespace: {{ quote $.Release.Namespace }}
data:
  mps-daemon.yaml.hbs: {{ toJson . }}
      {{- end }}
