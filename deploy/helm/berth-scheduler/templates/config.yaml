apiVersion: v1
kind: ConfigMap
metadata:
  name: berth
  namespace: {{ quote .Release.Namespace }}
data:
  # The addresses under services are headless Services, so each name stands for every ready copy.
  berth.yaml: |
    {{- include "berth.config" . | nindent 4 }}
