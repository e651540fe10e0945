apiVersion: 1
providers:
  - name: Spanledger
    type: file
    options:
      path: /etc/grafana/dashboards
