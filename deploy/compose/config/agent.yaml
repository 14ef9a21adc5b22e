clusters:
  - name: compose
    connector: hosts
    workerListen: 0.0.0.0:7448
    workerTokenFile: /credentials/agent/worker-token
tls:
  ca: /credentials/agent/ca.crt
  cert: /credentials/agent/agent.crt
  key: /credentials/agent/agent.key
