# Generated from deploy/helm/berth-scheduler by tools/generate_manifests.py.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: berth-commit
  namespace: "berth-scheduler"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: berth, app.kubernetes.io/component: commit}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: berth-decision
  namespace: "berth-scheduler"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: berth, app.kubernetes.io/component: decision}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: berth-rebalancer
  namespace: "berth-scheduler"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: berth, app.kubernetes.io/component: rebalancer}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: berth-sampler
  namespace: "berth-scheduler"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: berth, app.kubernetes.io/component: sampler}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: berth-submit
  namespace: "berth-scheduler"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: berth, app.kubernetes.io/component: submit}
---
apiVersion: v1
kind: Service
metadata:
  name: berth-commit
  namespace: "berth-scheduler"
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: berth, app.kubernetes.io/component: commit}
  ports:
    - {name: grpc, port: 7447, targetPort: grpc}
---
apiVersion: v1
kind: Service
metadata:
  name: berth-decision
  namespace: "berth-scheduler"
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: berth, app.kubernetes.io/component: decision}
  ports:
    - {name: grpc, port: 7446, targetPort: grpc}
---
apiVersion: v1
kind: Service
metadata:
  name: berth-rebalancer
  namespace: "berth-scheduler"
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: berth, app.kubernetes.io/component: rebalancer}
  ports:
    - {name: grpc, port: 7449, targetPort: grpc}
---
apiVersion: v1
kind: Service
metadata:
  name: berth-sampler
  namespace: "berth-scheduler"
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: berth, app.kubernetes.io/component: sampler}
  ports:
    - {name: grpc, port: 7445, targetPort: grpc}
---
apiVersion: v1
kind: Service
metadata:
  name: berth-submit
  namespace: "berth-scheduler"
spec:
  type: ClusterIP # Users outside the cluster need LoadBalancer.
  selector: {app.kubernetes.io/name: berth, app.kubernetes.io/component: submit}
  ports:
    - {name: grpc, port: 7443, targetPort: grpc}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: berth-commit
  namespace: "berth-scheduler"
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: berth, app.kubernetes.io/component: commit}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: berth, app.kubernetes.io/component: commit}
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
      topologySpreadConstraints:
      - labelSelector:
          matchLabels:
            app.kubernetes.io/name: berth
        matchLabelKeys:
        - pod-template-hash
        maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
      # Makes or upgrades the ledger's tables. Submit and the Rebalancer exit, and are restarted, until it has.
      # It is not a Job, whose image could not be changed. Copies take turns, and a repeat changes nothing.
      initContainers:
        - name: migrate
          args: [migrate]
          image: "berth:latest"
          imagePullPolicy: IfNotPresent
          env:
            - name: BERTH_LEDGER
              valueFrom: {secretKeyRef: {name: "berth-ledger", key: url}}
          resources:
            limits:
              memory: 512Mi
            requests:
              cpu: 100m
              memory: 128Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      containers:
        - name: berth
          args:
            - serve
            - commit
            - --config=/etc/berth/config/berth.yaml
            - --listen=0.0.0.0:7447
            - --health-listen=0.0.0.0:7440
            - --metrics-listen=0.0.0.0:7441
          image: "berth:latest"
          imagePullPolicy: IfNotPresent
          env:
            - name: BERTH_LEDGER
              valueFrom: {secretKeyRef: {name: "berth-ledger", key: url}}
          resources:
            limits:
              memory: 1Gi
            requests:
              cpu: 250m
              memory: 256Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          envFrom:
            - configMapRef: {name: berth-tracing, optional: true}
          ports:
            - {name: health, containerPort: 7440}
            - {name: metrics, containerPort: 7441}
            - {name: grpc, containerPort: 7447}
          startupProbe: {grpc: {port: 7440}, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 60}
          readinessProbe: {grpc: {port: 7440}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {grpc: {port: 7440}, periodSeconds: 10, timeoutSeconds: 10, failureThreshold: 6}
          lifecycle:
            preStop: {sleep: {seconds: 5}} # Serve on while the news of the stop reaches callers.
          volumeMounts:
            - {name: config, mountPath: /etc/berth/config, readOnly: true} # With subPath it would never be updated.
            - {name: tls, mountPath: /etc/berth/tls, readOnly: true}
            - {name: state, mountPath: /var/lib/berth}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: berth}}
        - {name: tls, secret: {secretName: "berth-tls", defaultMode: 0440}}
        - {name: state, emptyDir: {}} # All that must last is in the ledger and the store.
        - {name: tmp, emptyDir: {}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: berth-decision
  namespace: "berth-scheduler"
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: berth, app.kubernetes.io/component: decision}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: berth, app.kubernetes.io/component: decision}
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
      topologySpreadConstraints:
      - labelSelector:
          matchLabels:
            app.kubernetes.io/name: berth
        matchLabelKeys:
        - pod-template-hash
        maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
      containers:
        - name: berth
          args:
            - serve
            - decision
            - --config=/etc/berth/config/berth.yaml
            - --listen=0.0.0.0:7446
            - --health-listen=0.0.0.0:7440
            - --metrics-listen=0.0.0.0:7441
          image: "berth:latest"
          imagePullPolicy: IfNotPresent
          resources:
            limits:
              memory: 1Gi
            requests:
              cpu: 500m
              memory: 256Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          envFrom:
            - configMapRef: {name: berth-tracing, optional: true}
          ports:
            - {name: health, containerPort: 7440}
            - {name: metrics, containerPort: 7441}
            - {name: grpc, containerPort: 7446}
          startupProbe: {grpc: {port: 7440}, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 60}
          readinessProbe: {grpc: {port: 7440}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {grpc: {port: 7440}, periodSeconds: 10, timeoutSeconds: 10, failureThreshold: 6}
          lifecycle:
            preStop: {sleep: {seconds: 5}} # Serve on while the news of the stop reaches callers.
          volumeMounts:
            - {name: config, mountPath: /etc/berth/config, readOnly: true} # With subPath it would never be updated.
            - {name: tls, mountPath: /etc/berth/tls, readOnly: true}
            - {name: state, mountPath: /var/lib/berth}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: berth}}
        - {name: tls, secret: {secretName: "berth-tls", defaultMode: 0440}}
        - {name: state, emptyDir: {}} # All that must last is in the ledger and the store.
        - {name: tmp, emptyDir: {}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: berth-rebalancer
  namespace: "berth-scheduler"
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: berth, app.kubernetes.io/component: rebalancer}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: berth, app.kubernetes.io/component: rebalancer}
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
      topologySpreadConstraints:
      - labelSelector:
          matchLabels:
            app.kubernetes.io/name: berth
        matchLabelKeys:
        - pod-template-hash
        maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
      containers:
        - name: berth
          args:
            - serve
            - rebalancer
            - --config=/etc/berth/config/berth.yaml
            - --listen=0.0.0.0:7449
            - --health-listen=0.0.0.0:7440
            - --metrics-listen=0.0.0.0:7441
          image: "berth:latest"
          imagePullPolicy: IfNotPresent
          env:
            - name: BERTH_LEDGER
              valueFrom: {secretKeyRef: {name: "berth-ledger", key: url}}
          resources:
            limits:
              memory: 1Gi
            requests:
              cpu: 50m
              memory: 128Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          envFrom:
            - configMapRef: {name: berth-tracing, optional: true}
          ports:
            - {name: health, containerPort: 7440}
            - {name: metrics, containerPort: 7441}
            - {name: grpc, containerPort: 7449}
          startupProbe: {grpc: {port: 7440}, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 60}
          readinessProbe: {grpc: {port: 7440}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {grpc: {port: 7440}, periodSeconds: 10, timeoutSeconds: 10, failureThreshold: 6}
          lifecycle:
            preStop: {sleep: {seconds: 5}} # Serve on while the news of the stop reaches callers.
          volumeMounts:
            - {name: config, mountPath: /etc/berth/config, readOnly: true} # With subPath it would never be updated.
            - {name: tls, mountPath: /etc/berth/tls, readOnly: true}
            - {name: state, mountPath: /var/lib/berth}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: berth}}
        - {name: tls, secret: {secretName: "berth-tls", defaultMode: 0440}}
        - {name: state, emptyDir: {}} # All that must last is in the ledger and the store.
        - {name: tmp, emptyDir: {}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: berth-sampler
  namespace: "berth-scheduler"
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: berth, app.kubernetes.io/component: sampler}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: berth, app.kubernetes.io/component: sampler}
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
      topologySpreadConstraints:
      - labelSelector:
          matchLabels:
            app.kubernetes.io/name: berth
        matchLabelKeys:
        - pod-template-hash
        maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
      containers:
        - name: berth
          args:
            - serve
            - sampler
            - --config=/etc/berth/config/berth.yaml
            - --listen=0.0.0.0:7445
            - --health-listen=0.0.0.0:7440
            - --metrics-listen=0.0.0.0:7441
          image: "berth:latest"
          imagePullPolicy: IfNotPresent
          resources:
            limits:
              memory: 1Gi
            requests:
              cpu: 250m
              memory: 256Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          envFrom:
            - configMapRef: {name: berth-tracing, optional: true}
          ports:
            - {name: health, containerPort: 7440}
            - {name: metrics, containerPort: 7441}
            - {name: grpc, containerPort: 7445}
          startupProbe: {grpc: {port: 7440}, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 60}
          readinessProbe: {grpc: {port: 7440}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {grpc: {port: 7440}, periodSeconds: 10, timeoutSeconds: 10, failureThreshold: 6}
          lifecycle:
            preStop: {sleep: {seconds: 5}} # Serve on while the news of the stop reaches callers.
          volumeMounts:
            - {name: config, mountPath: /etc/berth/config, readOnly: true} # With subPath it would never be updated.
            - {name: tls, mountPath: /etc/berth/tls, readOnly: true}
            - {name: state, mountPath: /var/lib/berth}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: berth}}
        - {name: tls, secret: {secretName: "berth-tls", defaultMode: 0440}}
        - {name: state, emptyDir: {}} # All that must last is in the ledger and the store.
        - {name: tmp, emptyDir: {}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: berth-submit
  namespace: "berth-scheduler"
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: berth, app.kubernetes.io/component: submit}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: berth, app.kubernetes.io/component: submit}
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
      topologySpreadConstraints:
      - labelSelector:
          matchLabels:
            app.kubernetes.io/name: berth
        matchLabelKeys:
        - pod-template-hash
        maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
      containers:
        - name: berth
          args:
            - serve
            - submit
            - --config=/etc/berth/config/berth.yaml
            - --listen=0.0.0.0:7443
            - --health-listen=0.0.0.0:7440
            - --metrics-listen=0.0.0.0:7441
          image: "berth:latest"
          imagePullPolicy: IfNotPresent
          env:
            - name: BERTH_LEDGER
              valueFrom: {secretKeyRef: {name: "berth-ledger", key: url}}
          resources:
            limits:
              memory: 4Gi
            requests:
              cpu: 500m
              memory: 512Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          envFrom:
            - configMapRef: {name: berth-tracing, optional: true}
          ports:
            - {name: health, containerPort: 7440}
            - {name: metrics, containerPort: 7441}
            - {name: grpc, containerPort: 7443}
            - {name: gateway, containerPort: 7442}
          startupProbe: {grpc: {port: 7440}, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 60}
          readinessProbe: {grpc: {port: 7440}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {grpc: {port: 7440}, periodSeconds: 10, timeoutSeconds: 10, failureThreshold: 6}
          lifecycle:
            preStop: {sleep: {seconds: 5}} # Serve on while the news of the stop reaches callers.
          volumeMounts:
            - {name: config, mountPath: /etc/berth/config, readOnly: true} # With subPath it would never be updated.
            - {name: tls, mountPath: /etc/berth/tls, readOnly: true}
            - {name: state, mountPath: /var/lib/berth}
            - {name: tmp, mountPath: /tmp}
            - {name: public-tls, mountPath: /etc/berth/public-tls, readOnly: true}
            - {name: store, mountPath: /etc/berth/store, readOnly: true}
            # Otherwise each copy would make an administrator's token of its own.
            - {name: admin, mountPath: /var/lib/berth/token, subPath: token, readOnly: true}
      volumes:
        - {name: config, configMap: {name: berth}}
        - {name: tls, secret: {secretName: "berth-tls", defaultMode: 0440}}
        - {name: state, emptyDir: {}} # All that must last is in the ledger and the store.
        - {name: tmp, emptyDir: {}}
        - {name: public-tls, secret: {secretName: "berth-public-tls", defaultMode: 0440}}
        - {name: store, secret: {secretName: "berth-store", defaultMode: 0440, optional: true}}
        - {name: admin, secret: {secretName: "berth-admin", defaultMode: 0440}}
