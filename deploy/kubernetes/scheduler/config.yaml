# Generated from deploy/helm/berth-scheduler by tools/generate_manifests.py.
apiVersion: v1
kind: ConfigMap
metadata:
  name: berth
  namespace: "berth-scheduler"
data:
  # The addresses under services are headless Services, so each name stands for every ready copy.
  berth.yaml: |
    consoleUrl: https://localhost:7480
    remoteClusters:
      main:
        address: berth-agent.berth.svc:7444
    services:
      commit: berth-commit:7447
      decision: berth-decision:7446
      gatewayListen: 0.0.0.0:7442
      rebalancer: berth-rebalancer:7449
      sampler: berth-sampler:7445
      submit: berth-submit:7443
    stateDir: /var/lib/berth
    store:
      bucket: s3://your-bucket/berth
      credentialsFile: /etc/berth/store/credentials
      endpoint: https://your-s3-server.invalid
    tls:
      ca: /etc/berth/tls/ca.crt
      cert: /etc/berth/tls/service.crt
      key: /etc/berth/tls/service.key
      publicCert: /etc/berth/public-tls/public.crt
      publicKey: /etc/berth/public-tls/public.key
