{{- define "berth.labels" -}}
{app.kubernetes.io/name: berth, app.kubernetes.io/component: {{ . }}}
{{- end }}

{{- define "berth.ports" -}}
[{{ range $index, $port := . }}{{ if $index }}, {{ end }}{port: {{ int $port }}}{{ end }}]
{{- end }}

{{/* The whole configuration: the user's, and what ties the pods together. */}}
{{- define "berth.config" -}}
{{- $config := deepCopy .Values.config }}
{{- range list "services" "stateDir" "tls" "ledger" "clusters" }}
{{- if hasKey $config . }}
{{- fail (printf "remove config.%s: the chart sets services, stateDir and tls, the ledger's URL is in secrets.ledger, and clusters go under config.remoteClusters" .) }}
{{- end }}
{{- end }}
{{- $_ := set $config "stateDir" "/var/lib/berth" }}
{{- $_ = set $config "services" (dict "submit" "berth-submit:7443" "sampler" "berth-sampler:7445" "decision" "berth-decision:7446" "commit" "berth-commit:7447" "rebalancer" "berth-rebalancer:7449" "gatewayListen" "0.0.0.0:7442") }}
{{- $_ = set $config "tls" (dict "ca" "/etc/berth/tls/ca.crt" "cert" "/etc/berth/tls/service.crt" "key" "/etc/berth/tls/service.key" "publicCert" "/etc/berth/public-tls/public.crt" "publicKey" "/etc/berth/public-tls/public.key") }}
{{- if and .Values.copies.console (not $config.consoleUrl) }}
{{- $_ = set $config "consoleUrl" "https://localhost:7480" }}
{{- end }}
{{- if and (dig "store" "bucket" "" $config) .Values.secrets.store }}
{{- $_ = set $config.store "credentialsFile" "/etc/berth/store/credentials" }}
{{- end }}
{{- toYaml $config }}
{{- end }}

{{/* The fields of a pod's spec that the user's replace. It takes the chart's root, and the defaults of this pod. */}}
{{- define "berth.pod" -}}
{{- $security := dict "runAsNonRoot" true "runAsUser" 10001 "runAsGroup" 10001 "fsGroup" 10001 "seccompProfile" (dict "type" "RuntimeDefault") }}
{{- $spec := dict "automountServiceAccountToken" false "enableServiceLinks" false "securityContext" $security }}
{{- range list .defaults .root.Values.pod }}{{ range $key, $value := . }}{{ $_ := set $spec $key $value }}{{ end }}{{ end }}
{{- toYaml $spec }}
{{- end }}

{{/* What all containers have in common. It takes the chart's root, and the name of a service or "migrate". */}}
{{- define "berth.container" -}}
{{- $values := .root.Values -}}
{{- $ledger := not (has .name (list "sampler" "decision" "console")) -}}
image: {{ printf "%s:%s" $values.image.repository $values.image.tag | quote }}
imagePullPolicy: {{ $values.image.pullPolicy }}
{{- if or $ledger $values.env }}
env:
  {{- if $ledger }}
  - name: BERTH_LEDGER
    valueFrom: {secretKeyRef: {name: {{ quote $values.secrets.ledger }}, key: url}}
  {{- end }}
  {{- range $name, $value := $values.env }}
  - {name: {{ quote $name }}, value: {{ replace "$" "$$" $value | quote }}}
  {{- end }}
{{- end }}
resources: {{- get $values.resources .name | default dict | toYaml | nindent 2 }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}
