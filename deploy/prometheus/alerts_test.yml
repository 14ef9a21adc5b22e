# Run with: promtool test rules alerts_test.yml
# Each case has series that must raise an alert beside ones that must not. ALERTS lists all that fire.
rule_files: [alerts.yml]

tests:
  - name: services and owners
    interval: 1m
    input_series:
      - {series: 'up{job="berth", instance="commit"}', values: 0x5}
      - {series: 'up{job="berth", instance="restarted"}', values: 1 1 1 0 0 1}
      - {series: 'up{job="other", instance="web"}', values: 0x5}
      - {series: 'berth_service_info{service="submit"}', values: 1 1 1 1 1 stale}
      - {series: 'berth_pool_owned{pool="held", instance="a"}', values: 0x5}
      - {series: 'berth_pool_owned{pool="held", instance="b"}', values: 1+0x5}
      - {series: 'berth_pool_owned{pool="orphan", instance="a"}', values: 0x5}
    promql_expr_test:
      - expr: count by (alertname, instance, pool) (ALERTS{alertstate="firing"})
        eval_time: 4m
        exp_samples:
          - {labels: '{alertname="BerthServiceDown", instance="commit"}', value: 1}
          - {labels: '{alertname="BerthPoolUnowned", pool="orphan"}', value: 1}
    alert_rule_test:
      - alertname: BerthSubmitAbsent
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, service: submit}
            exp_annotations: {summary: "No Submit answers, so no job is accepted or started."}

  - name: clusters
    interval: 1m
    input_series:
      - {series: 'berth_service_info{service="submit"}', values: 1+0x20}
      - {series: 'berth_cluster_up{cluster="gone", instance="a"}', values: 0x20}
      - {series: 'berth_cluster_up{cluster="fine", instance="a"}', values: 0x20}
      - {series: 'berth_cluster_up{cluster="fine", instance="b"}', values: 1+0x20}
      - {series: 'berth_cluster_cache_age_seconds{cluster="blind"}', values: 0+60x20}
      - {series: 'berth_cluster_cache_age_seconds{cluster="fine"}', values: 0x20}
      - {series: 'berth_cluster_silence_seconds{cluster="gone"}', values: 0+60x20}
      - {series: 'berth_cluster_silence_seconds{cluster="fine"}', values: 4+0x20}
      - {series: 'berth_cluster_silent_runs{cluster="paused"}', values: 2+0x20}
      - {series: 'berth_cluster_silent_runs{cluster="restarting"}', values: 0x17 2 2 2}
      - {series: 'berth_cluster_silent_runs{cluster="fine"}', values: 0x20}
      - {series: 'berth_conflicts_total{cluster="contested"}', values: 0+300x20}
      - {series: 'berth_runs_placed_total{cluster="contested"}', values: 0+600x20}
      - {series: 'berth_conflicts_total{cluster="fine"}', values: 0+60x20}
      - {series: 'berth_runs_placed_total{cluster="fine"}', values: 0+600x20}
    promql_expr_test:
      - expr: count by (alertname, cluster) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="BerthClusterDown", cluster="gone"}', value: 1}
          - {labels: '{alertname="BerthCacheStale", cluster="gone"}', value: 1}
          - {labels: '{alertname="BerthCacheStale", cluster="blind"}', value: 1}
          - {labels: '{alertname="BerthRunsOnSilentNodes", cluster="paused"}', value: 1}
          - {labels: '{alertname="BerthManyConflicts", cluster="contested"}', value: 1}

  - name: waits and the ledger
    interval: 1m
    input_series:
      - {series: 'berth_service_info{service="submit"}', values: 1+0x40}
      - {series: 'berth_queue_longest_wait_seconds{pool="full"}', values: 3000+60x40}
      - {series: 'berth_pool_active{pool="full"}', values: 1+0x40}
      - {series: 'berth_queue_longest_wait_seconds{pool="paused"}', values: 3000+60x40}
      - {series: 'berth_pool_active{pool="paused"}', values: 0x40}
      - {series: 'berth_phase_seconds_bucket{phase="record", le="1.0"}', values: 0+60x20 1200+0x20}
      - {series: 'berth_phase_seconds_bucket{phase="record", le="2.5"}', values: 0+60x40}
      - {series: 'berth_phase_seconds_bucket{phase="record", le="+Inf"}', values: 0+60x40}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 18m
        exp_samples: []
      - expr: count by (alertname, pool) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="BerthLongWait", pool="full"}', value: 1}
          - {labels: '{alertname="BerthSlowLedger"}', value: 1}

  - name: certificates # The clock starts at 0. The values are 29, 31, 13 and 20 days.
    interval: 1m
    input_series:
      - {series: 'berth_service_info{service="submit"}', values: 1+0x20}
      - {series: 'berth_certificate_expiry_timestamp_seconds{certificate="public", instance="a"}', values: 2505600+0x20}
      - {series: 'berth_certificate_expiry_timestamp_seconds{certificate="authority", instance="a"}', values: 2678400+0x20}
      - {series: 'berth_certificate_expiry_timestamp_seconds{certificate="service", instance="a"}', values: 2505600+0x14 2678400+0x5}
      - {series: 'berth_certificate_expiry_timestamp_seconds{certificate="cluster", cluster="stuck"}', values: 1123200+0x20}
      - {series: 'berth_certificate_expiry_timestamp_seconds{certificate="cluster", cluster="fine"}', values: 1728000+0x20}
    promql_expr_test:
      - expr: count by (alertname, certificate, cluster) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="BerthCertificateExpiring", certificate="public"}', value: 1}
          - {labels: '{alertname="BerthClusterCertificateExpiring", cluster="stuck"}', value: 1}
