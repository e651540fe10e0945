apiVersion: 1
datasources:
  - name: Spanledger
    uid: spanledger
    type: grafana-clickhouse-datasource
    isDefault: true
    jsonData:
      host: clickhouse
      port: 9000
      protocol: native
      username: spanledger_sql
      defaultDatabase: spanledger
      traces: {defaultDatabase: spanledger, defaultTable: otel_traces, otelEnabled: true, otelVersion: latest}
      logs: {defaultDatabase: spanledger, defaultTable: otel_logs, otelEnabled: true, otelVersion: latest}
    secureJsonData:
      password: $CLICKHOUSE_SQL_PASSWORD
