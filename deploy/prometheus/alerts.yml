# One Prometheus is assumed to watch one Berth, under the job name "berth".
groups:
  - name: berth
    rules:
      - alert: BerthServiceDown
        expr: up{job="berth"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer. Read its log."

      - alert: BerthPoolUnowned
        expr: max by (pool) (berth_pool_owned) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No Submit holds the queue of pool {{ $labels.pool }}, so no job starts there. Check the ledger."

      - alert: BerthSubmitAbsent
        expr: absent(berth_service_info{service="submit"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No Submit answers, so no job is accepted or started.

      - alert: BerthClusterDown
        expr: max by (cluster) (berth_cluster_up) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: 'Cluster {{ $labels.cluster }} takes no jobs. "berth clusters" says why.'

      # An agent sends a summary at least every five seconds.
      - alert: BerthCacheStale
        expr: >-
          max by (cluster) (berth_cluster_cache_age_seconds) > 60
          or min by (cluster) (berth_cluster_silence_seconds) > 60
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Berth's view of cluster {{ $labels.cluster }} is old. Check its agent and its API server."

      - alert: BerthRunsOnSilentNodes
        expr: max by (cluster) (berth_cluster_silent_runs) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'Cluster {{ $labels.cluster }} has runs on nodes that do not answer. "berth doctor" names them.'

      - alert: BerthCertificateExpiring
        expr: berth_certificate_expiry_timestamp_seconds{certificate!="cluster"} - time() < 30 * 86400
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'The {{ $labels.certificate }} certificate of {{ $labels.instance }} has under 30 days left. Renew it.'

      # A joined cluster's certificate lasts 30 days, and its agent renews it after 10.
      - alert: BerthClusterCertificateExpiring
        expr: min by (cluster) (berth_certificate_expiry_timestamp_seconds{certificate="cluster"}) - time() < 14 * 86400
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Cluster {{ $labels.cluster }} has not renewed its certificate, which has under 14 days left. Check its agent."

      - alert: BerthLongWait
        expr: max by (pool) (berth_queue_longest_wait_seconds and berth_pool_active == 1) > 3600
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'A job has waited over an hour in pool {{ $labels.pool }}. "berth why" says what for.'

      - alert: BerthManyConflicts
        expr: >-
          sum by (cluster) (rate(berth_conflicts_total[5m]))
          > 0.1 + 0.25 * sum by (cluster) (rate(berth_runs_placed_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Chosen nodes in cluster {{ $labels.cluster }} are often full by the commit. Look for a rival scheduler."

      - alert: BerthSlowLedger
        expr: histogram_quantile(0.9, sum by (le) (rate(berth_phase_seconds_bucket{phase="record"}[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Recording runs takes over a second. Check the ledger's database and its disk.
