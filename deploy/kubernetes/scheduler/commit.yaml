# every-deployment.yaml adds the image, probes, security contexts and common volumes.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: berth-commit
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: berth, app.kubernetes.io/component: commit}
  template:
    metadata:
      labels: {app.kubernetes.io/name: berth, app.kubernetes.io/component: commit}
    spec:
      containers:
        - name: berth
          args:
            - serve
            - commit
            - --config=/etc/berth/config/berth.yaml
            - --listen=0.0.0.0:7447
            - --health-listen=0.0.0.0:7440
            - --metrics-listen=0.0.0.0:7441
          env:
            - name: BERTH_LEDGER
              valueFrom: {secretKeyRef: {name: berth-ledger, key: url}}
          ports:
            - {name: grpc, containerPort: 7447}
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: berth-commit
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: berth, app.kubernetes.io/component: commit}
  ports:
    - {name: grpc, port: 7447, targetPort: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: berth-commit
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: berth, app.kubernetes.io/component: commit}
