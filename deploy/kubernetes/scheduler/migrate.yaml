# Makes or upgrades the ledger's tables before Commit starts. Submit and the Rebalancer exit, and are restarted, until it
# has. It is not a Job, whose image could not be changed. Copies take turns, and a repeat changes nothing.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: berth-commit
spec:
  template:
    spec:
      initContainers:
        - name: migrate
          image: berth
          imagePullPolicy: IfNotPresent
          args: [migrate]
          env:
            - name: BERTH_LEDGER
              valueFrom: {secretKeyRef: {name: berth-ledger, key: url}}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
