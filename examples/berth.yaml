# berth up --config examples/berth.yaml
clusters:
  # This machine. Its jobs really run.
  - {name: here, connector: local, labels: {kind: real}}
  # Three made-up GPU nodes. A job that lands here holds room and runs nothing, so keep real work away
  # with `--cluster-selector kind=real`.
  - {name: what-if, connector: simulated, nodes: nodes.csv, labels: {kind: simulated}}
