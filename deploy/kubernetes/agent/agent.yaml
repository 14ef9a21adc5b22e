# Generated from deploy/helm/berth-agent by tools/generate_manifests.py.
apiVersion: v1
kind: Service
metadata:
  name: berth-agent
  namespace: "berth"
spec:
  type: LoadBalancer # The scheduler dials the agent. If it runs in this cluster, ClusterIP is enough.
  selector: {app.kubernetes.io/name: berth, app.kubernetes.io/component: agent}
  ports:
    - {name: grpc, port: 7444, targetPort: grpc}
---
# A StatefulSet starts no successor until its pod is known to be gone, so one agent acts at a time.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: berth-agent
  namespace: "berth"
spec:
  replicas: 1
  serviceName: berth-agent
  podManagementPolicy: Parallel # Otherwise a pod that never gets ready would block the rollout that mends it.
  selector:
    matchLabels: {app.kubernetes.io/name: berth, app.kubernetes.io/component: agent}
  template:
    metadata:
      labels: {app.kubernetes.io/name: berth, app.kubernetes.io/component: agent}
    spec:
      serviceAccountName: berth-agent
      enableServiceLinks: false
      securityContext:
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 10001
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: berth
          image: "berth:latest"
          imagePullPolicy: IfNotPresent
          args:
            - serve
            - agent
            - --config=/etc/berth/config/berth.yaml
            - --listen=0.0.0.0:7444
            - --health-listen=0.0.0.0:7440
            - --metrics-listen=0.0.0.0:7441
          envFrom:
            - configMapRef: {name: berth-tracing, optional: true}
          ports:
            - {name: grpc, containerPort: 7444}
            - {name: health, containerPort: 7440}
            - {name: metrics, containerPort: 7441}
          startupProbe: {grpc: {port: 7440}, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 150}
          readinessProbe: {grpc: {port: 7440}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {grpc: {port: 7440}, periodSeconds: 10, timeoutSeconds: 10, failureThreshold: 6}
          resources:
            limits:
              memory: 2Gi
            requests:
              cpu: 250m
              memory: 256Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/berth/config, readOnly: true}
            - {name: tls, mountPath: /etc/berth/tls, readOnly: true}
            - {name: state, mountPath: /var/lib/berth}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: berth-agent}}
        - {name: tls, secret: {secretName: "berth-agent-tls", defaultMode: 0440}}
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    # Up to 4 GiB of finished jobs' logs, the moves under way, and results until they are stored.
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: "8Gi"}
