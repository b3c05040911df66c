apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ quote .Release.Name }}
  namespace: {{ quote .Release.Namespace }}
  labels:
    app: nvidia-simulator
spec:
  selector:
    matchLabels:
      app: nvidia-simulator
  template:
    metadata:
      labels:
        app: nvidia-simulator
    spec:
      automountServiceAccountToken: false
      hostNetwork: true
      # Like a kernel module, it knows processes by the node's PIDs.
      hostPID: true
      priorityClassName: system-node-critical
      {{- with .Values.nodeSelector }}
      nodeSelector: {{- toYaml . | nindent 8 }}
      {{- end }}
      tolerations:
      - operator: Exists
      containers:
      - name: driver
        image: {{ quote .Values.image }}
        imagePullPolicy: IfNotPresent
        command:
        - nvidia-sim
        - run
        - --tmpfs
        - --node=$(NODE_NAME)
        - {{ print "--gpus=" .Values.gpus | quote }}
        - {{ print "--driver-version=" .Values.driverVersion | quote }}
        env:
        - name: NODE_NAME
          valueFrom:
            fieldRef:
              fieldPath: spec.nodeName
        securityContext:
          privileged: true
        startupProbe:
          exec:
            command: [nvidia-sim, state]
          periodSeconds: 1
          timeoutSeconds: 10
          failureThreshold: 60
        volumeMounts:
        - name: run-nvidia
          mountPath: /run/nvidia
          mountPropagation: Bidirectional
      volumes:
      - name: run-nvidia
        hostPath:
          path: /run/nvidia
          type: DirectoryOrCreate
