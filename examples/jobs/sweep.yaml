# One program over 100 inputs, four at a time. An index that fails is tried twice more, and the others go on.
apiVersion: batch/v1
kind: Job
metadata:
  name: squares
  labels:
    experiment: squares
spec:
  completions: 100
  parallelism: 4
  completionMode: Indexed
  backoffLimitPerIndex: 2
  maxFailedIndexes: 10
  activeDeadlineSeconds: 3600
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: main
          command: [sh, -c, 'echo "$0 squared is `expr $0 \* $0`"', $(JOB_COMPLETION_INDEX)]
          resources:
            requests: {cpu: 100m, memory: 32Mi}
