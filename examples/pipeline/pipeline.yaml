# Prepare data, train a model for each point of a grid, and pick the best. Each stage needs only python3.
#   berth submit examples/pipeline/pipeline.yaml --wait
apiVersion: v1
kind: Pod
metadata:
  name: prepare
  annotations:
    berth/upload: .
    berth/keep: "*.csv"
spec:
  containers:
    - name: main
      command: [python3, prepare.py]
      resources: {requests: {cpu: 1, memory: 128Mi}}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
  annotations:
    berth/upload: .
    berth/inputs: data=prepare
    berth/grid: |
      gamma=0.1,5,500
      ridge=0.1,10
    berth/keep: model.json
spec:
  parallelism: 6
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: main
          command: [python3, train.py, "{gamma}", "{ridge}"]
          resources: {requests: {cpu: 1, memory: 128Mi}}
---
apiVersion: v1
kind: Pod
metadata:
  name: pick
  annotations:
    berth/upload: .
    berth/inputs: |
      data=prepare
      models=train
    berth/keep: best.json
spec:
  containers:
    - name: main
      command: [python3, pick.py]
      resources: {requests: {cpu: 1, memory: 128Mi}}
