# What the five services have in common. kustomization.yaml merges it into each.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: every-deployment
spec:
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    spec:
      automountServiceAccountToken: false # Only agents talk to Kubernetes.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {app.kubernetes.io/name: berth}}
          matchLabelKeys: [pod-template-hash]
      containers:
        - name: berth
          image: berth
          imagePullPolicy: IfNotPresent
          envFrom:
            - configMapRef: {name: berth-tracing, optional: true}
          ports:
            - {name: health, containerPort: 7440}
            - {name: metrics, containerPort: 7441}
          startupProbe: {grpc: {port: 7440}, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 60}
          readinessProbe: {grpc: {port: 7440}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {grpc: {port: 7440}, periodSeconds: 10, timeoutSeconds: 10, failureThreshold: 6}
          lifecycle:
            preStop: {sleep: {seconds: 5}} # Serve on while the news of the stop reaches callers.
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/berth/config, readOnly: true} # With subPath it would never be updated.
            - {name: tls, mountPath: /etc/berth/tls, readOnly: true}
            - {name: state, mountPath: /var/lib/berth}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: berth}}
        - {name: tls, secret: {secretName: berth-tls, defaultMode: 0440}}
        - {name: state, emptyDir: {}} # All that must last is in the ledger and the store.
        - {name: tmp, emptyDir: {}}
