{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: berth-agent
  namespace: {{ quote .Release.Namespace }}
spec:
  podSelector:
    matchLabels: {{ include "berth.labels" . }}
  policyTypes: [Ingress, Egress]
  ingress:
    {{- if not .Values.join }}
    - ports: [{port: 7444}] # From anywhere: a caller must show the scheduler's certificate.
    {{- end }}
    - ports: [{port: 7441}]
      from:
        - namespaceSelector: {matchLabels: {berth/scrapes-metrics: "true"}}
  egress:
    - ports: {{ include "berth.ports" .Values.networkPolicy.apiServerPorts }} # The API server: see `kubectl get endpointslice kubernetes`.
    - ports: [{port: 53, protocol: UDP}, {port: 53}]
    - ports: [{port: 4317}, {port: 4318}] # A collector of traces.
    {{- range splitList "," .Values.join | compact }}
    - ports: [{port: {{ splitList ":" . | last | atoi }}}] # Submit.
    {{- end }}
{{- end }}
