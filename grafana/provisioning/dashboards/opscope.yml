apiVersion: 1

providers:
  - name: opscope
    folder: opscope
    type: file
    options:
      path: /var/lib/grafana/dashboards
