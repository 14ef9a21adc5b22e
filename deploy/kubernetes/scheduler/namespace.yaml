# Generated from deploy/helm/berth-scheduler by tools/generate_manifests.py.
apiVersion: v1
kind: Namespace
metadata:
  name: berth-scheduler
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
