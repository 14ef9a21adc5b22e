# Makes or upgrades the ledger's tables. The services that use them exit, and are restarted, until it has.
apiVersion: batch/v1
kind: Job
metadata:
  name: berth-migrate
spec:
  ttlSecondsAfterFinished: 60 # A Job cannot be changed, so it makes way for that of the next apply.
  template:
    metadata:
      labels: {app.kubernetes.io/name: berth, app.kubernetes.io/component: migrate}
    spec:
      restartPolicy: OnFailure
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: berth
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
