{{- if and (eq .Values.migration "hook") (not .Values.stopped) }}
# Helm changes nothing else until this has succeeded. The old version is still running then, and must not write to a
# ledger of a newer format, so the migration refuses to change the format under it.
apiVersion: batch/v1
kind: Job
metadata:
  name: berth-migrate
  namespace: {{ quote .Release.Namespace }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  backoffLimit: 1
  ttlSecondsAfterFinished: 86400 # Its log says what it did.
  template:
    metadata:
      # By another name, so that the last release's network policies do not hold it.
      labels: {app.kubernetes.io/name: berth-migrate}
    spec:
      {{- include "berth.pod" (dict "root" . "defaults" dict) | nindent 6 }}
      restartPolicy: Never
      containers:
        - name: migrate
          args: [migrate, --if-unused]
          {{- include "berth.container" (dict "root" . "name" "migrate") | nindent 10 }}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: berth-migrate
  namespace: {{ quote .Release.Namespace }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: berth-migrate}
  policyTypes: [Ingress, Egress]
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53}]
    - ports: {{ include "berth.ports" .Values.networkPolicy.ledgerPorts }}
{{- end }}
{{- end }}
