# Prometheus: scrapes the Collector and the servers in targets.yml, and evaluates the alerts.
global:
  scrape_interval: 15s
  evaluation_interval: 30s

rule_files:
  - rules/*.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: [alertmanager:9093]

scrape_configs:
  # What was pushed. It keeps its own job and instance: service.name and service.instance.id.
  - job_name: opscope-pushed
    honor_labels: true
    static_configs:
      - targets: [collector:8889]

  - job_name: opscope
    file_sd_configs:
      - files: [targets.yml]

  - job_name: opscope-collector
    static_configs:
      - targets: [collector:8888]
