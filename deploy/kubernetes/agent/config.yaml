# Generated from deploy/helm/berth-agent by tools/generate_manifests.py.
apiVersion: v1
kind: ConfigMap
metadata:
  name: berth-agent
  namespace: "berth"
data:
  # Keep the cluster's name while jobs run. They run in its namespace, where berth-agent-jobs must be bound.
  berth.yaml: |
    clusters:
    - connector: kubernetes
      name: main
      namespace: default
    stateDir: /var/lib/berth
    tls:
      ca: /etc/berth/tls/ca.crt
      cert: /etc/berth/tls/agent.crt
      key: /etc/berth/tls/agent.key
