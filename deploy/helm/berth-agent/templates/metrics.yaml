{{- if .Values.rights.metrics }}
# Optional. It lets the agent read what pods use from metrics-server, for `berth top` and for runs' peak memory.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth-agent-metrics
rules:
  - apiGroups: [metrics.k8s.io]
    resources: [pods]
    verbs: [list]
{{- range .Values.namespaces.jobs }}
---
# There must be one for each namespace that users are mapped to.
{{ include "berth.binding" (dict "root" $ "role" "metrics" "namespace" .) }}
{{- end }}
{{- end }}
