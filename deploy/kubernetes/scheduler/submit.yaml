# every-deployment.yaml adds the image, probes, security contexts and common volumes.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: berth-submit
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: berth, app.kubernetes.io/component: submit}
  template:
    metadata:
      labels: {app.kubernetes.io/name: berth, app.kubernetes.io/component: submit}
    spec:
      containers:
        - name: berth
          args:
            - serve
            - submit
            - --config=/etc/berth/config/berth.yaml
            - --listen=0.0.0.0:7443
            - --health-listen=0.0.0.0:7440
            - --metrics-listen=0.0.0.0:7441
          env:
            - name: BERTH_LEDGER
              valueFrom: {secretKeyRef: {name: berth-ledger, key: url}}
          ports:
            - {name: grpc, containerPort: 7443}
            - {name: gateway, containerPort: 7442}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 4Gi}
          volumeMounts:
            - {name: public-tls, mountPath: /etc/berth/public-tls, readOnly: true}
            - {name: store, mountPath: /etc/berth/store, readOnly: true}
            # Otherwise each copy would make an administrator's token of its own.
            - {name: admin, mountPath: /var/lib/berth/token, subPath: token, readOnly: true}
      volumes:
        - {name: public-tls, secret: {secretName: berth-public-tls, defaultMode: 0440}}
        - {name: store, secret: {secretName: berth-store, defaultMode: 0440, optional: true}}
        - {name: admin, secret: {secretName: berth-admin, defaultMode: 0440}}
---
apiVersion: v1
kind: Service
metadata:
  name: berth-submit
spec:
  type: ClusterIP # For users outside the cluster, LoadBalancer.
  selector: {app.kubernetes.io/name: berth, app.kubernetes.io/component: submit}
  ports:
    - {name: grpc, port: 7443, targetPort: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: berth-submit
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: berth, app.kubernetes.io/component: submit}
