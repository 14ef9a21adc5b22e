apiVersion: v1
kind: ConfigMap
metadata:
  name: berth-agent
  namespace: berth
data:
  # The agent reads this as it starts. After a change: kubectl -n berth rollout restart statefulset/berth-agent
  berth.yaml: |
    clusters:
      - name: main # As in the scheduler's remoteClusters. Keep it while jobs run.
        connector: kubernetes
        namespace: default # Where jobs run. rbac.yaml must bind berth-agent-jobs there.
    stateDir: /var/lib/berth
    tls:
      ca: /etc/berth/tls/ca.crt
      cert: /etc/berth/tls/agent.crt
      key: /etc/berth/tls/agent.key
