{{- if not (has .Values.cluster.namespace .Values.namespaces.jobs) }}
{{- fail (printf "jobs run in cluster.namespace, %q, where the agent would have no rights: add it to namespaces.jobs" .Values.cluster.namespace) }}
{{- end }}
{{- if has .Release.Namespace .Values.namespaces.jobs }}
{{- fail (printf "jobs in %q could mount the agent's key: install the agent in a namespace of its own, with --namespace berth" .Release.Namespace) }}
{{- end }}
{{- with .Values.cluster.gpuShareNamespace }}
{{- if ne . $.Values.rights.gpuShareNamespace }}
{{- fail (printf "the agent would have no rights in cluster.gpuShareNamespace: set rights.gpuShareNamespace to %q too" .) }}
{{- end }}
{{- end -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: berth-agent
  namespace: {{ quote .Release.Namespace }}
data:
  # Keep the cluster's name while jobs run. They run in its namespace, where berth-agent-jobs must be bound.
  berth.yaml: |
    {{- include "berth.config" . | nindent 4 }}
