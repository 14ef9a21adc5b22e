# To add a cluster, list its agent here. The services notice within seconds.
remoteClusters:
  compose: {address: "agent:7444"}

services:
  submit: submit:7443
  sampler: sampler:7445
  decision: decision:7446
  commit: commit:7447
  rebalancer: rebalancer:7449
  console: console:7480
ledger: postgresql://berth@postgres/berth
store:
  folder: /var/lib/berth/store # In the volume submit-state, which every copy of Submit mounts.
consoleUrl: https://localhost:7480
jaegerUrl: http://localhost:16686
tls:
  ca: /credentials/tls/ca.crt
  cert: /credentials/tls/service.crt
  key: /credentials/tls/service.key
  publicCert: /credentials/tls/public.crt
  publicKey: /credentials/tls/public.key
