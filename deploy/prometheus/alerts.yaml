# Alerting rules for Prometheus. Name this file under rule_files, and call the scrape job replayring.
groups:
  - name: replayring
    rules:
      - alert: ReplayringNotServing
        expr: up{job="replayring"} == 0 or replayring_ready == 0
        for: 5m
      - alert: TrainingOnStaleRows
        expr: rate(replayring_table_appended_rows_total[5m]) == 0 and rate(replayring_table_sampled_rows_total[5m]) > 0
        for: 10m
      - alert: TableStalled
        expr: >-
          replayring_table_waiters > 0
          and rate(replayring_table_appended_rows_total[5m]) + rate(replayring_table_sampled_rows_total[5m]) == 0
          unless sum without (consumer) (rate(replayring_consumer_finished_total[5m])) > 0
        for: 10m
      - alert: ConsumerStalled
        expr: replayring_consumer_available + replayring_consumer_leased > 0 and rate(replayring_consumer_finished_total[5m]) == 0
        for: 25m
      - alert: LeasesExpiring
        expr: rate(replayring_consumer_expired_total[10m]) > 0.1 * rate(replayring_consumer_finished_total[10m])
        for: 15m
      # Stale and removed rows go because a client asks for it.
      - alert: RowsDropped
        expr: increase(replayring_table_dropped_rows_total{reason=~"attempts|incomplete"}[10m]) > 0
      - alert: GroupLeftOpen
        expr: replayring_groups_oldest_open_seconds > 3600

      - alert: SourceFailed
        expr: replayring_source_state{state="failed"} == 1
      - alert: SourceRejecting
        expr: replayring_source_state{state="rejecting"} == 1
        for: 1m
      # The sum keeps the alert's clock running while a source goes from one of these states to another.
      - alert: SourceInTrouble
        expr: sum without (state) (replayring_source_state{state=~"starting|rejecting|retrying|failed"}) > 0
        for: 5m
      - alert: SourceFallingBehind
        expr: deriv(replayring_source_lag_records[10m]) > 0 and replayring_source_lag_records > 10000
        for: 15m
      # increase() would miss what a source counts before its first scrape, which is when it finds records lost.
      - alert: RecordsDropped
        expr: >-
          replayring_source_records_total{outcome=~"rejected|lost"} > 0
          unless replayring_source_records_total == last_over_time(replayring_source_records_total[1h] offset 10m)
      - alert: DeadLettersUndelivered
        expr: >-
          replayring_source_undelivered_total > 0
          unless replayring_source_undelivered_total == last_over_time(replayring_source_undelivered_total[1h] offset 10m)

      - alert: DiskInTrouble
        expr: replayring_store_unsynced_seconds > 10 or increase(replayring_store_snapshot_failures_total[1h]) > 0
      - alert: ServerErrors
        expr: increase(replayring_request_duration_seconds_count{code=~"internal|out_of_space"}[10m]) > 0
