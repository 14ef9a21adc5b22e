{{- if .Values.rights.exec }}
# Optional. It lets the agent run commands in every pod of a namespace, which uploads, results, checkpoints and
# `berth exec` need.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth-agent-exec
rules:
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create] # A WebSocket needs get, and from Kubernetes 1.35 create too.
{{- range .Values.namespaces.jobs }}
---
# There must be one for each namespace that users are mapped to.
{{ include "berth.binding" (dict "root" $ "role" "exec" "namespace" .) }}
{{- end }}
{{- end }}
