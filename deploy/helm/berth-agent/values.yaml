image: # Where this cluster pulls your build from.
  repository: berth
  tag: latest
  pullPolicy: IfNotPresent

cluster: # This cluster's entry in the configuration, with any key of the kubernetes connector.
  name: main # As the scheduler knows it. Keep it while jobs run.
  namespace: default # Where jobs run.

# The rest of the agent's configuration, such as pools. The chart adds stateDir and tls. A change restarts the pod.
config: {}

# Submit's HOST:PORT, for an invited agent that dials out. Commas part several. If empty, the scheduler dials the agent.
join: ""

secrets: # You make one of these, in the release's namespace.
  tls: berth-agent-tls # Without join: ca.crt, agent.crt, agent.key
  join: berth-agent-join # With join: token. It may be deleted once the agent has joined.

namespaces:
  jobs: [default] # cluster.namespace, and each that users are mapped to.
  workloads: [default] # Each whose pods name `schedulerName: berth`.

rights:
  exec: true # Commands in every pod of the jobs' namespaces, for files and `berth exec`.
  metrics: true # What pods use, for `berth top`.
  karpenter: false # Labelling nodes, in a cluster that Karpenter grows.
  gpuShareNamespace: "" # Makes the namespace that cluster.gpuShareNamespace names. Keep it until its last pod has gone.

resources: {requests: {cpu: 250m, memory: 256Mi}, limits: {memory: 2Gi}}

storage: # Kubernetes lets neither change after the installation. Enlarge the claim itself.
  size: 8Gi
  className: "" # If empty, the cluster's default.

service: # There is none with join.
  type: LoadBalancer # If the scheduler runs in this cluster, ClusterIP is enough.
  annotations: {}
  loadBalancerSourceRanges: []

networkPolicy:
  enabled: true
  apiServerPorts: [443, 6443, 8443] # See `kubectl get endpointslice kubernetes`.

# Further fields of the pod's spec, such as imagePullSecrets, nodeSelector, tolerations or dnsConfig.
pod: {}

# Variables of the container, as NAME: "value".
env: {}
