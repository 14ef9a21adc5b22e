{{- /* Running services follow these keys, so they restart nothing. */}}
{{- $checksum := omit (include "berth.config" . | fromYaml) "remoteClusters" "teams" "administrators" | toJson | sha256sum }}
{{- $spread := dict "topologyKey" "kubernetes.io/hostname" "maxSkew" 1 "whenUnsatisfiable" "ScheduleAnyway" "labelSelector" (dict "matchLabels" (dict "app.kubernetes.io/name" "berth")) "matchLabelKeys" (list "pod-template-hash") }}
{{- range $name, $port := dict "submit" 7443 "sampler" 7445 "decision" 7446 "commit" 7447 "rebalancer" 7449 }}
{{- $submit := eq $name "submit" }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: berth-{{ $name }}
  namespace: {{ quote $.Release.Namespace }}
spec:
  replicas: {{ ternary 0 (get $.Values.copies $name | int) $.Values.stopped }}
  selector:
    matchLabels: {{ include "berth.labels" $name }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {{ include "berth.labels" $name }}
      annotations: {berth/config-checksum: {{ quote $checksum }}}
    spec:
      {{- include "berth.pod" (dict "root" $ "defaults" (dict "topologySpreadConstraints" (list $spread))) | nindent 6 }}
      {{- if and (eq $name "commit") (eq $.Values.migration "initContainer") }}
      # Makes or upgrades the ledger's tables. Submit and the Rebalancer exit, and are restarted, until it has.
      # It is not a Job, whose image could not be changed. Copies take turns, and a repeat changes nothing.
      initContainers:
        - name: migrate
          args: [migrate]
          {{- include "berth.container" (dict "root" $ "name" "migrate") | nindent 10 }}
      {{- end }}
      containers:
        - name: berth
          args:
            - serve
            - {{ $name }}
            - --config=/etc/berth/config/berth.yaml
            - --listen=0.0.0.0:{{ $port }}
            - --health-listen=0.0.0.0:7440
            - --metrics-listen=0.0.0.0:7441
          {{- include "berth.container" (dict "root" $ "name" $name) | nindent 10 }}
          envFrom:
            - configMapRef: {name: berth-tracing, optional: true}
          ports:
            - {name: health, containerPort: 7440}
            - {name: metrics, containerPort: 7441}
            - {name: grpc, containerPort: {{ $port }}}
            {{- if $submit }}
            - {name: gateway, containerPort: 7442}
            {{- end }}
          startupProbe: {grpc: {port: 7440}, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 60}
          readinessProbe: {grpc: {port: 7440}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {grpc: {port: 7440}, periodSeconds: 10, timeoutSeconds: 10, failureThreshold: 6}
          lifecycle:
            preStop: {sleep: {seconds: 5}} # Serve on while the news of the stop reaches callers.
          volumeMounts:
            - {name: config, mountPath: /etc/berth/config, readOnly: true} # With subPath it would never be updated.
            - {name: tls, mountPath: /etc/berth/tls, readOnly: true}
            - {name: state, mountPath: /var/lib/berth}
            - {name: tmp, mountPath: /tmp}
            {{- if $submit }}
            - {name: public-tls, mountPath: /etc/berth/public-tls, readOnly: true}
            {{- if $.Values.secrets.store }}
            - {name: store, mountPath: /etc/berth/store, readOnly: true}
            {{- end }}
            # Otherwise each copy would make an administrator's token of its own.
            - {name: admin, mountPath: /var/lib/berth/token, subPath: token, readOnly: true}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: berth}}
        - {name: tls, secret: {secretName: {{ quote $.Values.secrets.tls }}, defaultMode: 0440}}
        - {name: state, emptyDir: {}} # All that must last is in the ledger and the store.
        - {name: tmp, emptyDir: {}}
        {{- if $submit }}
        - {name: public-tls, secret: {secretName: {{ quote $.Values.secrets.publicTls }}, defaultMode: 0440}}
        {{- with $.Values.secrets.store }}
        - {name: store, secret: {secretName: {{ quote . }}, defaultMode: 0440, optional: true}}
        {{- end }}
        - {name: admin, secret: {secretName: {{ quote $.Values.secrets.admin }}, defaultMode: 0440}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: berth-{{ $name }}
  namespace: {{ quote $.Release.Namespace }}
  {{- if and $submit $.Values.service.annotations }}
  annotations: {{ toJson $.Values.service.annotations }}
  {{- end }}
spec:
  {{- if $submit }}
  type: {{ $.Values.service.type }} # Users outside the cluster need LoadBalancer.
  {{- with $.Values.service.loadBalancerSourceRanges }}
  loadBalancerSourceRanges: {{ toJson . }}
  {{- end }}
  {{- else }}
  clusterIP: None
  {{- end }}
  selector: {{ include "berth.labels" $name }}
  ports:
    - {name: grpc, port: {{ $port }}, targetPort: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: berth-{{ $name }}
  namespace: {{ quote $.Release.Namespace }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ include "berth.labels" $name }}
{{- end }}
