apiVersion: 1
providers:
  - name: slotwise
    folder: Slotwise
    type: file
    options:
      path: /etc/grafana/dashboards
