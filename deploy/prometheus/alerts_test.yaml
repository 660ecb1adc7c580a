# For `promtool test rules`. Each series has one value a minute.
rule_files: [alerts.yaml]
tests:
  - name: a failed source fires at once, and a rejecting one after a minute
    interval: 1m
    input_series:
      - {series: 'replayring_source_state{source="a", state="failed"}', values: 0 1 1 1}
      - {series: 'replayring_source_state{source="b", state="rejecting"}', values: 0 1 1 0}
    alert_rule_test:
      - {eval_time: 0m, alertname: SourceFailed}
      - {eval_time: 1m, alertname: SourceFailed, exp_alerts: [{exp_labels: {source: a, state: failed}}]}
      - {eval_time: 1m, alertname: SourceRejecting}
      - {eval_time: 2m, alertname: SourceRejecting, exp_alerts: [{exp_labels: {source: b, state: rejecting}}]}
      - {eval_time: 3m, alertname: SourceRejecting}

  - name: trouble fires whichever bad states it passes through, and back-pressure does not
    interval: 1m
    input_series:
      - {series: 'replayring_source_state{source="a", state="starting"}', values: 1 0 0 1 0 0 0}
      - {series: 'replayring_source_state{source="a", state="retrying"}', values: 0 1 0 0 1 0 0}
      - {series: 'replayring_source_state{source="a", state="rejecting"}', values: 0 0 1 0 0 0 0}
      - {series: 'replayring_source_state{source="a", state="failed"}', values: 0 0 0 0 0 1 0}
      - {series: 'replayring_source_state{source="b", state="paused"}', values: 1x6}
      - {series: 'replayring_source_state{source="c", state="running"}', values: 1x6}
    alert_rule_test:
      - {eval_time: 4m, alertname: SourceInTrouble}
      - {eval_time: 5m, alertname: SourceInTrouble, exp_alerts: [{exp_labels: {source: a}}]}
      - {eval_time: 6m, alertname: SourceInTrouble}

  - name: only a large lag that grows fires
    interval: 1m
    input_series:
      - {series: 'replayring_source_lag_records{source="a", partition="0"}', values: 20000+100x20}
      - {series: 'replayring_source_lag_records{source="a", partition="1"}', values: 90000-100x20}
      - {series: 'replayring_source_lag_records{source="a", partition="2"}', values: 0+1x20}
    alert_rule_test:
      - {eval_time: 20m, alertname: SourceFallingBehind, exp_alerts: [{exp_labels: {source: a, partition: "0"}}]}

  - name: dropped records fire for ten minutes, also those counted before the first scrape
    interval: 1m
    input_series:
      - {series: 'replayring_source_records_total{source="a", outcome="rejected"}', values: 0x19 3x30}
      - {series: 'replayring_source_records_total{source="a", outcome="lost"}', values: _x20 400x30}
      - {series: 'replayring_source_records_total{source="a", outcome="accepted"}', values: 0+9x50}
      - {series: 'replayring_source_records_total{source="a", outcome="duplicate"}', values: 0+9x50}
      - {series: 'replayring_source_undelivered_total{source="a"}', values: _x20 3x30}
    alert_rule_test:
      - {eval_time: 19m, alertname: RecordsDropped}
      - eval_time: 21m
        alertname: RecordsDropped
        exp_alerts: [{exp_labels: {source: a, outcome: rejected}}, {exp_labels: {source: a, outcome: lost}}]
      - {eval_time: 21m, alertname: DeadLettersUndelivered, exp_alerts: [{exp_labels: {source: a}}]}
      - {eval_time: 31m, alertname: RecordsDropped}
      - {eval_time: 31m, alertname: DeadLettersUndelivered}

  - name: an old count does not fire again after missed scrapes or a restart
    interval: 1m
    input_series:
      - {series: 'replayring_source_records_total{source="a", outcome="lost"}', values: 5x14 stale _x14 5x9 0x9}
    alert_rule_test:
      - {eval_time: 32m, alertname: RecordsDropped}
      - {eval_time: 42m, alertname: RecordsDropped}

  - name: the rules for the server and its tables
    interval: 1m
    input_series:
      - {series: 'up{job="replayring", instance="down"}', values: 0x15}
      - {series: 'replayring_ready{instance="well"}', values: 1x15}
      - {series: 'replayring_table_appended_rows_total{table="stale"}', values: 7x15}
      - {series: 'replayring_table_sampled_rows_total{table="stale"}', values: 0+9x15}
      - {series: 'replayring_table_waiters{table="stale"}', values: 1x15}
      - {series: 'replayring_table_appended_rows_total{table="stalled"}', values: 7x15}
      - {series: 'replayring_table_sampled_rows_total{table="stalled"}', values: 7x15}
      - {series: 'replayring_table_waiters{table="stalled"}', values: 1x15}
      - {series: 'replayring_store_snapshot_failures_total{instance="full"}', values: 0x9 1x5}
      - {series: 'replayring_request_duration_seconds_count{code="internal"}', values: 0x9 1x5}
      - {series: 'replayring_request_duration_seconds_count{code="invalid"}', values: 0+9x15}
    alert_rule_test:
      - {eval_time: 15m, alertname: ReplayringNotServing, exp_alerts: [{exp_labels: {job: replayring, instance: down}}]}
      - {eval_time: 15m, alertname: TrainingOnStaleRows, exp_alerts: [{exp_labels: {table: stale}}]}
      - {eval_time: 15m, alertname: TableStalled, exp_alerts: [{exp_labels: {table: stalled}}]}
      - {eval_time: 15m, alertname: DiskInTrouble, exp_alerts: [{exp_labels: {instance: full}}]}
      - {eval_time: 15m, alertname: ServerErrors, exp_alerts: [{exp_labels: {code: internal}}]}

  - name: a consumer that finishes nothing of what it could get fires, and one that works keeps its table from firing
    interval: 1m
    input_series:
      - {series: 'replayring_consumer_available{table="t", consumer="dead"}', values: 8x30}
      - {series: 'replayring_consumer_leased{table="t", consumer="dead"}', values: 0x30}
      - {series: 'replayring_consumer_finished_total{table="t", consumer="dead"}', values: 5x30}
      - {series: 'replayring_consumer_available{table="t", consumer="idle"}', values: 0x30}
      - {series: 'replayring_consumer_leased{table="t", consumer="idle"}', values: 0x30}
      - {series: 'replayring_consumer_finished_total{table="t", consumer="idle"}', values: 5x30}
      - {series: 'replayring_consumer_available{table="t", consumer="busy"}', values: 8x30}
      - {series: 'replayring_consumer_leased{table="t", consumer="busy"}', values: 8x30}
      - {series: 'replayring_consumer_finished_total{table="t", consumer="busy"}', values: 0+8x30}
      - {series: 'replayring_table_appended_rows_total{table="t"}', values: 7x30}
      - {series: 'replayring_table_sampled_rows_total{table="t"}', values: 0x30}
      - {series: 'replayring_table_waiters{table="t"}', values: 1x30}
    alert_rule_test:
      - {eval_time: 20m, alertname: ConsumerStalled}
      - {eval_time: 30m, alertname: ConsumerStalled, exp_alerts: [{exp_labels: {table: t, consumer: dead}}]}
      - {eval_time: 30m, alertname: TableStalled}

  - name: leases that keep running out fire, and one killed worker does not
    interval: 1m
    input_series:
      - {series: 'replayring_consumer_expired_total{consumer="slow"}', values: 0+20x30}
      - {series: 'replayring_consumer_finished_total{consumer="slow"}', values: 0+100x30}
      - {series: 'replayring_consumer_expired_total{consumer="killed"}', values: 0x4 640x25}
      - {series: 'replayring_consumer_finished_total{consumer="killed"}', values: 0+100x30}
    alert_rule_test:
      - {eval_time: 21m, alertname: LeasesExpiring, exp_alerts: [{exp_labels: {consumer: slow}}]}

  - name: rows that nobody asked to drop fire for ten minutes, and a group fires after an hour
    interval: 1m
    input_series:
      - {series: 'replayring_table_dropped_rows_total{reason="attempts"}', values: 0x4 2x20}
      - {series: 'replayring_table_dropped_rows_total{reason="incomplete"}', values: 3x25}
      - {series: 'replayring_table_dropped_rows_total{reason="stale"}', values: 0+8x25}
      - {series: 'replayring_groups_oldest_open_seconds{table="t"}', values: 3000+60x25}
    alert_rule_test:
      - {eval_time: 6m, alertname: RowsDropped, exp_alerts: [{exp_labels: {reason: attempts}}]}
      - {eval_time: 20m, alertname: RowsDropped}
      - {eval_time: 6m, alertname: GroupLeftOpen}
      - {eval_time: 20m, alertname: GroupLeftOpen, exp_alerts: [{exp_labels: {table: t}}]}
