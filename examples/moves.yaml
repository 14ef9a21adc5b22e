# berth moves order examples/moves.yaml
moves:
  - {pod: web/1, workload: web, from: node-a, to: node-b}
  - {pod: web/2, workload: web, from: node-b, to: node-c}
  - {pod: db/1, workload: db, from: node-c, to: node-b}
  - {pod: db/2, workload: db, from: node-c, to: node-d}
limits:
  movesPerBatch: 3
  perWorkload: {web: 1, db: 1}
