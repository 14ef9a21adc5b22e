{{- $checksum := omit (include "berth.config" . | fromYaml) "remoteClusters" "teams" "administrators" | toJson | sha256sum }}
# It has one copy, since it keeps its sessions in its own folder.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: berth-console
  namespace: {{ quote .Release.Namespace }}
spec:
  replicas: {{ ternary 0 (int .Values.copies.console) .Values.stopped }}
  selector:
    matchLabels: {{ include "berth.labels" "console" }}
  template:
    metadata:
      labels: {{ include "berth.labels" "console" }}
      annotations: {berth/config-checksum: {{ quote $checksum }}}
    spec:
      {{- include "berth.pod" (dict "root" . "defaults" dict) | nindent 6 }}
      containers:
        - name: berth
          args:
            - serve
            - console
            - --config=/etc/berth/config/berth.yaml
            - --listen=0.0.0.0:7480
            - --health-listen=0.0.0.0:7440
            - --metrics-listen=0.0.0.0:7441
          {{- include "berth.container" (dict "root" . "name" "console") | nindent 10 }}
          ports:
            - {name: health, containerPort: 7440}
            - {name: metrics, containerPort: 7441}
            - {name: https, containerPort: 7480}
          startupProbe: {grpc: {port: 7440}, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 60}
          readinessProbe: {grpc: {port: 7440}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {grpc: {port: 7440}, periodSeconds: 10, timeoutSeconds: 10, failureThreshold: 6}
          volumeMounts:
            - {name: config, mountPath: /etc/berth/config, readOnly: true}
            - {name: authority, mountPath: /etc/berth/tls, readOnly: true}
            - {name: public-tls, mountPath: /etc/berth/public-tls, readOnly: true}
            - {name: state, mountPath: /var/lib/berth}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: berth}}
        - name: authority # Without the services' key.
          secret: {secretName: {{ quote .Values.secrets.tls }}, defaultMode: 0440, items: [{key: ca.crt, path: ca.crt}]}
        - {name: public-tls, secret: {secretName: {{ quote .Values.secrets.publicTls }}, defaultMode: 0440}}
        - {name: state, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: berth-console
  namespace: {{ quote .Release.Namespace }}
spec:
  selector: {{ include "berth.labels" "console" }}
  ports:
    - {name: https, port: 7480, targetPort: https}
