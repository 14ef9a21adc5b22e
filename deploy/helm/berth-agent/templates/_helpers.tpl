{{- define "berth.labels" -}}
{app.kubernetes.io/name: berth, app.kubernetes.io/component: agent}
{{- end }}

{{- define "berth.ports" -}}
[{{ range $index, $port := . }}{{ if $index }}, {{ end }}{port: {{ int $port }}}{{ end }}]
{{- end }}

{{/* The whole configuration: the user's, and where the pod has its files. */}}
{{- define "berth.config" -}}
{{- $config := deepCopy .Values.config }}
{{- range list "clusters" "stateDir" "tls" }}
{{- if hasKey $config . }}
{{- fail (printf "remove config.%s: the chart sets stateDir and tls, and makes clusters from the value cluster" .) }}
{{- end }}
{{- end }}
{{- $_ := set $config "stateDir" "/var/lib/berth" }}
{{- $_ = set $config "clusters" (list (set (deepCopy .Values.cluster) "connector" "kubernetes")) }}
{{- if not .Values.join }}
{{- $_ = set $config "tls" (dict "ca" "/etc/berth/tls/ca.crt" "cert" "/etc/berth/tls/agent.crt" "key" "/etc/berth/tls/agent.key") }}
{{- end }}
{{- toYaml $config }}
{{- end }}

{{/* Gives the agent a role. It takes the chart's root, the role, and a namespace unless it is for the whole cluster. */}}
{{- define "berth.binding" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ if not .namespace }}Cluster{{ end }}RoleBinding
metadata:
  name: berth-agent-{{ .role }}
  {{- with .namespace }}
  namespace: {{ quote . }}
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: berth-agent-{{ .role }}}
subjects:
  - {kind: ServiceAccount, name: berth-agent, namespace: {{ quote .root.Release.Namespace }}}
{{- end }}
