# Scrapes the pods of deploy/kubernetes, from a Prometheus in the same cluster that may list and watch pods.
# The network policies admit it once its namespace has the label berth/scrapes-metrics=true.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: berth
    kubernetes_sd_configs:
      - role: pod
        selectors: [{role: pod, label: app.kubernetes.io/name=berth}]
    relabel_configs:
      - {source_labels: [__meta_kubernetes_pod_container_port_name], regex: metrics, action: keep}
      - {source_labels: [__meta_kubernetes_pod_name], target_label: instance}
