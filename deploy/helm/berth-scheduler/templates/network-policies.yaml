{{- if .Values.networkPolicy.enabled }}
# This shuts Berth's pods off from all but metrics, DNS and traces. The policies below open the rest.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: berth-everyone
  namespace: {{ quote .Release.Namespace }}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: berth}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: 7441}]
      from:
        - namespaceSelector: {matchLabels: {berth/scrapes-metrics: "true"}}
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53}]
    - ports: [{port: 4317}, {port: 4318}] # A collector of traces.
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: berth-submit
  namespace: {{ quote .Release.Namespace }}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: submit}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: 7443}] # Users and agents that dial out, from anywhere.
    - ports: [{port: 7442}]
      from:
        - podSelector:
            matchExpressions:
              - {key: app.kubernetes.io/component, operator: In, values: [submit, sampler, commit, rebalancer]}
  egress:
    - ports: [{port: 7445}]
      to:
        - podSelector: {matchLabels: {app.kubernetes.io/component: sampler}}
    - ports: [{port: 7446}] # Only to ask for its status.
      to:
        - podSelector: {matchLabels: {app.kubernetes.io/component: decision}}
    - ports: [{port: 7447}] # Only to ask for its status.
      to:
        - podSelector: {matchLabels: {app.kubernetes.io/component: commit}}
    - ports: [{port: 7449}] # Only to ask for its status.
      to:
        - podSelector: {matchLabels: {app.kubernetes.io/component: rebalancer}}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: berth-sampler
  namespace: {{ quote .Release.Namespace }}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: sampler}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: 7445}]
      from:
        - podSelector: {matchLabels: {app.kubernetes.io/component: submit}}
  egress:
    - ports: [{port: 7446}]
      to:
        - podSelector: {matchLabels: {app.kubernetes.io/component: decision}}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: berth-decision
  namespace: {{ quote .Release.Namespace }}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: decision}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: 7446}]
      from:
        - podSelector: {matchLabels: {app.kubernetes.io/component: sampler}}
        - podSelector: {matchLabels: {app.kubernetes.io/component: submit}}
  egress:
    - ports: [{port: 7447}]
      to:
        - podSelector: {matchLabels: {app.kubernetes.io/component: commit}}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: berth-commit
  namespace: {{ quote .Release.Namespace }}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: commit}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 7447}]
      from:
        - podSelector: {matchLabels: {app.kubernetes.io/component: decision}}
        - podSelector: {matchLabels: {app.kubernetes.io/component: submit}}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: berth-rebalancer
  namespace: {{ quote .Release.Namespace }}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: rebalancer}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 7449}]
      from:
        - podSelector: {matchLabels: {app.kubernetes.io/component: submit}}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: berth-console
  namespace: {{ quote .Release.Namespace }}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: console}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: 7480}] # Browsers, from anywhere.
  egress:
    - ports: [{port: 7443}]
      to:
        - podSelector: {matchLabels: {app.kubernetes.io/component: submit}}
    - ports: {{ include "berth.ports" .Values.networkPolicy.webPorts }} # The port of oidc.issuer.
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: berth-to-agents
  namespace: {{ quote .Release.Namespace }}
spec:
  podSelector:
    matchExpressions: [{key: app.kubernetes.io/component, operator: In, values: [submit, sampler, commit, rebalancer]}]
  policyTypes: [Egress]
  egress:
    - ports: {{ include "berth.ports" .Values.networkPolicy.agentPorts }} # Every port in remoteClusters. Add `to` with an ipBlock to narrow it.
    - ports: [{port: 7442}]
      to:
        - podSelector: {matchLabels: {app.kubernetes.io/component: submit}}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: berth-to-ledger
  namespace: {{ quote .Release.Namespace }}
spec:
  podSelector:
    matchExpressions: [{key: app.kubernetes.io/component, operator: In, values: [submit, commit, rebalancer]}]
  policyTypes: [Egress]
  egress:
    - ports: {{ include "berth.ports" .Values.networkPolicy.ledgerPorts }} # The port in the ledger's URL. Add `to` with an ipBlock to narrow it.
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: berth-to-store
  namespace: {{ quote .Release.Namespace }}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: submit}
  policyTypes: [Egress]
  egress:
    - ports: {{ include "berth.ports" .Values.networkPolicy.webPorts }} # The port of store.endpoint, and of oidc.issuer. Add `to` with an ipBlock to narrow it.
{{- end }}
