# berth submit examples/jobs/hello.yaml --wait
apiVersion: v1
kind: Pod
metadata:
  name: hello
spec:
  restartPolicy: Never
  containers:
    # With a command and no image, the job runs as a plain process.
    - name: main
      command: [sh, -c, 'echo "$GREETING from Berth"']
      env:
        - {name: GREETING, value: Hello}
      resources:
        requests: {cpu: 100m, memory: 64Mi}
