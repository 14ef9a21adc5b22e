# Scrapes the services of deploy/compose, from a container on its "scheduler" network.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: berth
    static_configs:
      - targets: ["submit:7441", "sampler:7441", "decision:7441", "commit:7441", "rebalancer:7441", "console:7441", "agent:7441"]
