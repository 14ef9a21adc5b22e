{{- $security := dict "runAsNonRoot" true "runAsUser" 10001 "runAsGroup" 10001 "fsGroup" 10001 "fsGroupChangePolicy" "OnRootMismatch" "seccompProfile" (dict "type" "RuntimeDefault") }}
{{- $pod := dict "enableServiceLinks" false "securityContext" $security }}
{{- range $key, $value := .Values.pod }}{{ $_ := set $pod $key $value }}{{ end -}}
# A StatefulSet starts no successor until its pod is known to be gone, so one agent acts at a time.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: berth-agent
  namespace: {{ quote .Release.Namespace }}
spec:
  replicas: 1
  serviceName: berth-agent
  podManagementPolicy: Parallel # Otherwise a pod that never gets ready would block the rollout that mends it.
  selector:
    matchLabels: {{ include "berth.labels" . }}
  template:
    metadata:
      labels: {{ include "berth.labels" . }}
      annotations: {berth/config-checksum: {{ include "berth.config" . | sha256sum | quote }}}
    spec:
      serviceAccountName: berth-agent
      {{- toYaml $pod | nindent 6 }}
      containers:
        - name: berth
          image: {{ printf "%s:%s" .Values.image.repository .Values.image.tag | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            - agent
            - --config=/etc/berth/config/berth.yaml
            {{- if .Values.join }}
            - {{ printf "--join=%s" .Values.join | quote }}
            - --join-token-file=/etc/berth/join/token
            {{- else }}
            - --listen=0.0.0.0:7444
            {{- end }}
            - --health-listen=0.0.0.0:7440
            - --metrics-listen=0.0.0.0:7441
          {{- with .Values.env }}
          env:
            {{- range $name, $value := . }}
            - {name: {{ quote $name }}, value: {{ replace "$" "$$" $value | quote }}}
            {{- end }}
          {{- end }}
          envFrom:
            - configMapRef: {name: berth-tracing, optional: true}
          ports:
            {{- if not .Values.join }}
            - {name: grpc, containerPort: 7444}
            {{- end }}
            - {name: health, containerPort: 7440}
            - {name: metrics, containerPort: 7441}
          startupProbe: {grpc: {port: 7440}, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 150}
          readinessProbe: {grpc: {port: 7440}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {grpc: {port: 7440}, periodSeconds: 10, timeoutSeconds: 10, failureThreshold: 6}
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/berth/config, readOnly: true}
            {{- if .Values.join }}
            - {name: join, mountPath: /etc/berth/join, readOnly: true}
            {{- else }}
            - {name: tls, mountPath: /etc/berth/tls, readOnly: true}
            {{- end }}
            - {name: state, mountPath: /var/lib/berth}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: berth-agent}}
        {{- if .Values.join }}
        - {name: join, secret: {secretName: {{ quote .Values.secrets.join }}, defaultMode: 0440, optional: true}}
        {{- else }}
        - {name: tls, secret: {secretName: {{ quote .Values.secrets.tls }}, defaultMode: 0440}}
        {{- end }}
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    # Up to 4 GiB of finished jobs' logs, the moves under way, and results until they are stored.
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: {{ quote .Values.storage.size }}}
        {{- with .Values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
{{- if not .Values.join }}
---
apiVersion: v1
kind: Service
metadata:
  name: berth-agent
  namespace: {{ quote .Release.Namespace }}
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.service.type }} # The scheduler dials the agent. If it runs in this cluster, ClusterIP is enough.
  {{- with .Values.service.loadBalancerSourceRanges }}
  loadBalancerSourceRanges: {{ toJson . }}
  {{- end }}
  selector: {{ include "berth.labels" . }}
  ports:
    - {name: grpc, port: 7444, targetPort: grpc}
{{- end }}
