# every-deployment.yaml adds the image, probes, security contexts and common volumes.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: berth-sampler
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: berth, app.kubernetes.io/component: sampler}
  template:
    metadata:
      labels: {app.kubernetes.io/name: berth, app.kubernetes.io/component: sampler}
    spec:
      containers:
        - name: berth
          args:
            - serve
            - sampler
            - --config=/etc/berth/config/berth.yaml
            - --listen=0.0.0.0:7445
            - --health-listen=0.0.0.0:7440
            - --metrics-listen=0.0.0.0:7441
          ports:
            - {name: grpc, containerPort: 7445}
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: berth-sampler
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: berth, app.kubernetes.io/component: sampler}
  ports:
    - {name: grpc, port: 7445, targetPort: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: berth-sampler
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: berth, app.kubernetes.io/component: sampler}
