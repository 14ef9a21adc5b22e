# Generated from deploy/helm/berth-agent by tools/generate_manifests.py.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: berth-agent
  namespace: "berth"
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: berth, app.kubernetes.io/component: agent}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: 7444}] # From anywhere: a caller must show the scheduler's certificate.
    - ports: [{port: 7441}]
      from:
        - namespaceSelector: {matchLabels: {berth/scrapes-metrics: "true"}}
  egress:
    - ports: [{port: 443}, {port: 6443}, {port: 8443}] # The API server: see `kubectl get endpointslice kubernetes`.
    - ports: [{port: 53, protocol: UDP}, {port: 53}]
    - ports: [{port: 4317}, {port: 4318}] # A collector of traces.
