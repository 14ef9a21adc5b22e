# Generated from deploy/helm/berth-scheduler by tools/generate_manifests.py.
apiVersion: v1
kind: Service
metadata:
  name: berth-console
  namespace: "berth-scheduler"
spec:
  selector: {app.kubernetes.io/name: berth, app.kubernetes.io/component: console}
  ports:
    - {name: https, port: 7480, targetPort: https}
---
# It has one copy, since it keeps its sessions in its own folder.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: berth-console
  namespace: "berth-scheduler"
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: berth, app.kubernetes.io/component: console}
  template:
    metadata:
      labels: {app.kubernetes.io/name: berth, app.kubernetes.io/component: console}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        fsGroup: 10001
        runAsGroup: 10001
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: berth
          args:
            - serve
            - console
            - --config=/etc/berth/config/berth.yaml
            - --listen=0.0.0.0:7480
            - --health-listen=0.0.0.0:7440
            - --metrics-listen=0.0.0.0:7441
          image: "berth:latest"
          imagePullPolicy: IfNotPresent
          resources:
            limits:
              memory: 1Gi
            requests:
              cpu: 100m
              memory: 128Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          ports:
            - {name: health, containerPort: 7440}
            - {name: metrics, containerPort: 7441}
            - {name: https, containerPort: 7480}
          startupProbe: {grpc: {port: 7440}, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 60}
          readinessProbe: {grpc: {port: 7440}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {grpc: {port: 7440}, periodSeconds: 10, timeoutSeconds: 10, failureThreshold: 6}
          volumeMounts:
            - {name: config, mountPath: /etc/berth/config, readOnly: true}
            - {name: authority, mountPath: /etc/berth/tls, readOnly: true}
            - {name: public-tls, mountPath: /etc/berth/public-tls, readOnly: true}
            - {name: state, mountPath: /var/lib/berth}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: berth}}
        - name: authority # Without the services' key.
          secret: {secretName: "berth-tls", defaultMode: 0440, items: [{key: ca.crt, path: ca.crt}]}
        - {name: public-tls, secret: {secretName: "berth-public-tls", defaultMode: 0440}}
        - {name: state, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
