# every-deployment.yaml adds the image, probes, security contexts and common volumes.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: berth-decision
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: berth, app.kubernetes.io/component: decision}
  template:
    metadata:
      labels: {app.kubernetes.io/name: berth, app.kubernetes.io/component: decision}
    spec:
      containers:
        - name: berth
          args:
            - serve
            - decision
            - --config=/etc/berth/config/berth.yaml
            - --listen=0.0.0.0:7446
            - --health-listen=0.0.0.0:7440
            - --metrics-listen=0.0.0.0:7441
          ports:
            - {name: grpc, containerPort: 7446}
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: berth-decision
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: berth, app.kubernetes.io/component: decision}
  ports:
    - {name: grpc, port: 7446, targetPort: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: berth-decision
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: berth, app.kubernetes.io/component: decision}
