# every-deployment.yaml adds the image, probes, security contexts and common volumes.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: berth-rebalancer
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: berth, app.kubernetes.io/component: rebalancer}
  template:
    metadata:
      labels: {app.kubernetes.io/name: berth, app.kubernetes.io/component: rebalancer}
    spec:
      containers:
        - name: berth
          args:
            - serve
            - rebalancer
            - --config=/etc/berth/config/berth.yaml
            - --listen=0.0.0.0:7449
            - --health-listen=0.0.0.0:7440
            - --metrics-listen=0.0.0.0:7441
          env:
            - name: BERTH_LEDGER
              valueFrom: {secretKeyRef: {name: berth-ledger, key: url}}
          ports:
            - {name: grpc, containerPort: 7449}
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: berth-rebalancer
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: berth, app.kubernetes.io/component: rebalancer}
  ports:
    - {name: grpc, port: 7449, targetPort: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: berth-rebalancer
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: berth, app.kubernetes.io/component: rebalancer}
