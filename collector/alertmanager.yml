# Alerts are shown in Alertmanager and Grafana, and sent nowhere until the receiver names a place:
# https://prometheus.io/docs/alerting/latest/configuration/#receiver-integration-settings
route:
  receiver: operators
  # One message holds a drop in tok/s and the bricks that explain it.
  group_by: [namespace, job, model]
  group_wait: 1m

receivers:
  - name: operators
