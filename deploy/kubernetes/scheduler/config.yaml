apiVersion: v1
kind: ConfigMap
metadata:
  name: berth
data:
  # Running services follow remoteClusters. After any other change: kubectl -n berth-scheduler rollout restart deployment
  berth.yaml: |
    remoteClusters:
      main: {address: "berth-agent.berth.svc:7444"} # The agent in this same cluster.
    services: # Headless Services, so each name stands for every ready copy.
      sampler: berth-sampler:7445
      decision: berth-decision:7446
      commit: berth-commit:7447
      rebalancer: berth-rebalancer:7449
      gatewayListen: 0.0.0.0:7442 # Where the services reach agents that dial out. Submit opens it once one is invited.
    stateDir: /var/lib/berth
    store: # For jobs' files and finished logs. Jobs without files run before it is set up.
      bucket: s3://your-bucket/berth
      endpoint: https://your-s3-server.invalid # For Amazon's, remove this and set region.
      credentialsFile: /etc/berth/store/credentials
    tls:
      ca: /etc/berth/tls/ca.crt
      cert: /etc/berth/tls/service.crt
      key: /etc/berth/tls/service.key
      publicCert: /etc/berth/public-tls/public.crt
      publicKey: /etc/berth/public-tls/public.key
