# Spanledger, a ClickHouse server and Grafana on one machine: see docs/deploy.md.
name: spanledger

x-spanledger: &spanledger
  build:
    context: ../..
    dockerfile: deploy/Dockerfile
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-accounts: &accounts
  SPANLEDGER_CLICKHOUSE_URL: http://spanledger_writer@clickhouse:8123/spanledger
  SPANLEDGER_CLICKHOUSE_PASSWORD: ${CLICKHOUSE_WRITER_PASSWORD:?run ./make-env}
  SPANLEDGER_CLICKHOUSE_SQL_USER: spanledger_sql
  SPANLEDGER_CLICKHOUSE_SQL_PASSWORD: ${CLICKHOUSE_SQL_PASSWORD:?run ./make-env}

services:
  # No depends_on: rows stay in the spool until the ClickHouse schema and accounts exist.
  spanledger:
    <<: *spanledger
    environment:
      <<: *accounts
      SPANLEDGER_LISTEN_CONSOLE_URL: http://localhost:4319
    ports: ["127.0.0.1:4317:4317", "127.0.0.1:4318:4318", "127.0.0.1:4319:4319"]
    volumes: [spanledger:/var/lib/spanledger]
    restart: unless-stopped
    stop_grace_period: 45s
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:4319/readyz')"]
      interval: 10s

  # Creates the schema and accounts. It is the only Spanledger container with the administrator's password.
  setup:
    <<: *spanledger
    command: [clickhouse, setup, --admin, admin]
    environment:
      <<: *accounts
      SPANLEDGER_CLICKHOUSE_ADMIN_PASSWORD: ${CLICKHOUSE_ADMIN_PASSWORD:?run ./make-env}
    depends_on:
      clickhouse: {condition: service_healthy}

  clickhouse:
    image: clickhouse/clickhouse-server:26.12
    environment:
      CLICKHOUSE_USER: admin
      CLICKHOUSE_PASSWORD: ${CLICKHOUSE_ADMIN_PASSWORD:?run ./make-env}
      CLICKHOUSE_DEFAULT_ACCESS_MANAGEMENT: "1"
    volumes:
      - clickhouse:/var/lib/clickhouse
      - ./clickhouse.xml:/etc/clickhouse-server/config.d/spanledger.xml:ro
    ulimits:
      nofile: 262144
    restart: unless-stopped
    healthcheck:
      test: [CMD, wget, --quiet, --spider, "http://127.0.0.1:8123/ping"]
      interval: 5s
      retries: 24

  grafana:
    image: grafana/grafana:12.3.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_ADMIN_PASSWORD:?run ./make-env}
      GF_PLUGINS_PREINSTALL_SYNC: grafana-clickhouse-datasource
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      CLICKHOUSE_SQL_PASSWORD: ${CLICKHOUSE_SQL_PASSWORD:?run ./make-env}
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - grafana:/var/lib/grafana
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
    restart: unless-stopped
    depends_on:
      setup: {condition: service_completed_successfully}

volumes:
  spanledger:
  clickhouse:
  grafana:
