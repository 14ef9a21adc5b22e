# Goes in Grafana's provisioning/dashboards folder. Put berth.json in the folder that it names.
apiVersion: 1
providers:
  - name: berth
    type: file
    options:
      path: /var/lib/grafana/dashboards/berth
