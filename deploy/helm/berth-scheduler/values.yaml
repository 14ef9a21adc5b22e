image: # Where this cluster pulls your build from.
  repository: berth
  tag: latest
  pullPolicy: IfNotPresent

# Berth's configuration, such as remoteClusters, store and pools. The chart adds services, stateDir, tls and
# store.credentialsFile. A change restarts the pods, unless they follow that key as they run.
# Left out, consoleUrl is https://localhost:7480, which suits "kubectl port-forward".
config: {}

secrets: # You make these, in the release's namespace.
  ledger: berth-ledger # url
  tls: berth-tls # ca.crt, service.crt, service.key
  publicTls: berth-public-tls # public.crt, public.key
  admin: berth-admin # token
  store: berth-store # credentials. Set "" where the pods get their rights to the bucket in another way.

copies: {submit: 2, sampler: 2, decision: 2, commit: 2, rebalancer: 2, console: 1} # The console has 1, or 0.

# Runs no copies and no migration, for a backup before a new ledger format. Jobs go on running.
stopped: false

# What makes and upgrades the ledger's tables: a hook, or an initContainer of Commit where nothing runs hooks.
migration: hook

resources:
  submit: {requests: {cpu: 500m, memory: 512Mi}, limits: {memory: 4Gi}}
  sampler: {requests: {cpu: 250m, memory: 256Mi}, limits: {memory: 1Gi}}
  decision: {requests: {cpu: 500m, memory: 256Mi}, limits: {memory: 1Gi}}
  commit: {requests: {cpu: 250m, memory: 256Mi}, limits: {memory: 1Gi}}
  rebalancer: {requests: {cpu: 50m, memory: 128Mi}, limits: {memory: 1Gi}}
  console: {requests: {cpu: 100m, memory: 128Mi}, limits: {memory: 1Gi}}
  migrate: {requests: {cpu: 100m, memory: 128Mi}, limits: {memory: 512Mi}}

service: # Submit's.
  type: ClusterIP # For users and agents outside the cluster, LoadBalancer.
  annotations: {}
  loadBalancerSourceRanges: []

networkPolicy:
  enabled: true
  ledgerPorts: [5432]
  agentPorts: [7444] # Every port in remoteClusters.
  webPorts: [443] # Those of store.endpoint, oidc.issuer and an autoscaling webhook.

# Further fields of every pod's spec, such as imagePullSecrets, nodeSelector, tolerations or dnsConfig.
pod: {}

# Variables of every container, as NAME: "value".
env: {}
