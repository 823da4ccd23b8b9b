# `docker compose up`, then open http://localhost:3000. docs/guides/backend.md is the manual.
# Nothing here asks for a password, so every port is published on 127.0.0.1 only.
name: opscope

# Docker and Podman hand their proxy to each container, and it cannot reach the others.
x-direct: &direct
  no_proxy: &neighbours "localhost,127.0.0.1,host.docker.internal,collector,prometheus,alertmanager,jaeger,demo-server,${no_proxy:-${NO_PROXY:-}}"
  NO_PROXY: *neighbours
x-logging: &logging
  driver: json-file # Podman has this one too
  options: {max-size: 20m}
x-service: &service
  restart: unless-stopped
  logging: *logging
  environment: *direct
  # After a umask of 027 or 077, the images' own users cannot read the configs. This is root with
  # no privilege but to pass file modes, and all that it has of the host is mounted read-only.
  user: "0"
  cap_drop: [ALL]
  cap_add: [DAC_OVERRIDE]
  security_opt: [no-new-privileges]
# BusyBox's wget ignores no_proxy, so each check has `-Y off`.
x-health: &health
  interval: 10s
  timeout: 5s
  retries: 12

volumes:
  collector:
  prometheus:
  alertmanager:
  jaeger:
  grafana:
  demo:

services:
  collector:
    <<: *service
    build: collector
    command:
      - --config=/etc/opscope/config.yml
      # - --config=/etc/opscope/overlays/persistent-queue.yml
    volumes:
      - ./collector:/etc/opscope:ro,z
      - collector:/var/lib/otelcol
    ports:
      - 127.0.0.1:4317:4317
      - 127.0.0.1:4318:4318
    healthcheck:
      <<: *health
      test: [CMD, wget, -Y, "off", -qO, /dev/null, "http://127.0.0.1:13133/"]

  prometheus:
    <<: *service
    image: docker.io/prom/prometheus:v3.13.1
    command:
      - --config.file=/etc/opscope/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --enable-feature=exemplar-storage
      - --web.enable-remote-write-receiver
      - --web.external-url=http://localhost:9090
    volumes:
      - ./collector:/etc/opscope:ro,z
      - prometheus:/prometheus
    extra_hosts:
      - host.docker.internal:host-gateway
    ports:
      - 127.0.0.1:9090:9090
    healthcheck:
      <<: *health
      test: [CMD, wget, -Y, "off", -qO, /dev/null, "http://127.0.0.1:9090/-/ready"]

  alertmanager:
    <<: *service
    image: docker.io/prom/alertmanager:v0.34.0
    command:
      - --config.file=/etc/opscope/alertmanager.yml
      - --storage.path=/alertmanager
      - --cluster.listen-address=
      - --web.external-url=http://localhost:9093
    volumes:
      - ./collector:/etc/opscope:ro,z
      - alertmanager:/alertmanager
    ports:
      - 127.0.0.1:9093:9093
    healthcheck:
      <<: *health
      test: [CMD, wget, -Y, "off", -qO, /dev/null, "http://127.0.0.1:9093/-/ready"]

  jaeger:
    <<: *service
    image: docker.io/jaegertracing/jaeger:2.12.0
    command:
      - --config=/etc/opscope/jaeger.yml
    volumes:
      - ./collector:/etc/opscope:ro,z
      - jaeger:/tmp
    ports:
      - 127.0.0.1:16686:16686
    healthcheck:
      <<: *health
      test: [CMD, wget, -Y, "off", -qO, /dev/null, "http://127.0.0.1:16686/api/services"]

  grafana:
    <<: *service
    image: docker.io/grafana/grafana:13.1.0
    environment:
      <<: *direct
      # There is no account. An editor can open Explore, where exemplars show their traces.
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Editor
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /var/lib/grafana/dashboards/opscope-overview.json
      GF_FEATURE_TOGGLES_ENABLE: prometheusSpecialCharsInLabelValues
    volumes:
      - ./grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro,z
      - ./grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro,z
      - ./grafana/dashboards:/var/lib/grafana/dashboards:ro,z
      - grafana:/var/lib/grafana
    ports:
      - 127.0.0.1:3000:3000
    depends_on:
      prometheus: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, wget, -Y, "off", -qO, /dev/null, "http://127.0.0.1:3000/api/health"]

  # The demo profile is built from the source, so `opscope stack` leaves out the rest of this file.
  demo-server:
    <<: &demo
      profiles: [demo]
      build:
        context: .
        dockerfile: collector/demo.Dockerfile
      # A plain `docker compose down` passes over a profile, so these end with the Collector.
      entrypoint: [python, collector/while_up.py, "http://collector:13133/"]
      restart: on-failure
      logging: *logging
    command:
      - sh
      - -c
      - >-
        opscope peaks; exec opscope run --host 0.0.0.0 --
        transformers serve HuggingFaceTB/SmolLM2-135M-Instruct --host 0.0.0.0 --port 8000
        --device cpu --dtype float32
    environment:
      <<: *direct
      OTEL_SERVICE_NAME: demo
      OTEL_EXPORTER_OTLP_ENDPOINT: http://collector:4318
      OTEL_METRICS_EXPORTER: otlp
      OTEL_METRIC_EXPORT_INTERVAL: "5000"
    volumes:
      - demo:/home/demo/.cache
    ports:
      - 127.0.0.1:8000:8000
      - 127.0.0.1:9464:9464
    depends_on:
      collector: {condition: service_healthy}
    healthcheck:
      <<: *health
      start_period: 10m # the first start downloads the model
      test: [CMD, wget, -Y, "off", -qO, /dev/null, "http://127.0.0.1:8000/health"]

  demo-load:
    <<: *demo
    environment: *direct
    command: >-
      python examples/load_generator.py --url http://demo-server:8000
      --model HuggingFaceTB/SmolLM2-135M-Instruct --concurrency 2 --seconds 0
    depends_on:
      demo-server: {condition: service_healthy}
