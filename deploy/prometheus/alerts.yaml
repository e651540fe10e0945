# These rules expect a scrape job named `spanledger`. docs/operations.md has the response to each alert.
groups:
  - name: spanledger
    rules:
      - alert: SpanledgerDown
        expr: up{job="spanledger"} == 0 or absent(up{job="spanledger"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Spanledger is unreachable, so audit events are queued by their senders or lost.

      - alert: SpanledgerCannotStore
        expr: spanledger_stores_failing > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: An audit log or the spool cannot be written, and telemetry is being rejected.

      - alert: SpanledgerDiskFilling
        expr: spanledger_disk_free_bytes < 2 * 2^30 or predict_linear(spanledger_disk_free_bytes[6h], 24 * 3600) < 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The data directory has under 2 GiB free, or will be full within a day.

      - alert: SpanledgerRefusingRequests
        expr: rate(spanledger_refused_requests_total[5m]) > 0.01 * rate(spanledger_requests_total[5m])
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: More than one request is rejected for every hundred stored.

      - alert: SpanledgerRefusingRecords
        expr: increase(spanledger_refused_records_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Records were rejected, and their senders will not retry them.

      - alert: SpanledgerRefusingTokens
        expr: rate(spanledger_refused_credentials_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests keep arriving with a missing, invalid or expired token.

      - alert: SpanledgerSilent
        expr: rate(spanledger_requests_total[30m]) == 0 and rate(spanledger_requests_total[30m] offset 1d) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: No telemetry is arriving, although some did at this time yesterday.

      - alert: SpanledgerClickHouseFailing
        expr: spanledger_clickhouse_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Writes to ClickHouse fail. Ingest continues, and rows stay in the spool.

      - alert: SpanledgerSpoolBehind
        expr: spanledger_spool_oldest_seconds > 300 and spanledger_clickhouse_failing == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: ClickHouse is accepting rows more slowly than they arrive.

      - alert: SpanledgerSpoolFilling
        expr: spanledger_spool_bytes / spanledger_spool_limit_bytes > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The spool is over half full.

      - alert: SpanledgerShedding
        expr: increase(spanledger_shed_spans_total[10m]) + increase(spanledger_shed_logs_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: Spans or logs are being dropped. Audit events and totals are not.

      - alert: SpanledgerBatchSetAside
        expr: spanledger_spool_set_aside_batches > 0
        labels: {severity: warning}
        annotations:
          summary: ClickHouse rejected rows, which are now in a dead-letter batch.

      - alert: SpanledgerHoldWindowFull
        expr: increase(spanledger_sampling_decided_early_spans_total[15m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The tail-sampling buffer is full, so a run that fails late may have an incomplete trace.

      - alert: SpanledgerSiblingDown
        expr: spanledger_sibling_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A collector cannot reach one of its peers.
