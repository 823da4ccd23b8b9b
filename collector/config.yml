# The OpenTelemetry Collector: OTLP in; spans to Jaeger; metrics held for Prometheus to scrape.
# It listens on every interface, as a container must. Overlays are further --config files.
# Nothing here authenticates: whoever reaches a port may use it.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: 0.0.0.0:4317
      http:
        endpoint: 0.0.0.0:4318

processors:
  memory_limiter:
    check_interval: 1s
    limit_mib: 800
    spike_limit_mib: 200

exporters:
  otlp_grpc:
    endpoint: jaeger:4317
    tls:
      insecure: true
    # While Jaeger is away, spans wait in memory for up to 5 minutes. See overlays/persistent-queue.yml.
    sending_queue:
      sizer: items
      queue_size: 200000
      batch:
        flush_timeout: 200ms
        min_size: 1024
        max_size: 2048 # keeps a message under gRPC's 4 MB
  prometheus:
    endpoint: 0.0.0.0:8889
    enable_open_metrics: true # exemplars exist only in this format
    without_scope_info: true
    translation_strategy: UnderscoreEscapingWithSuffixes

extensions:
  health_check:
    endpoint: 0.0.0.0:13133

service:
  extensions: [health_check]
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_grpc]
    metrics:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [prometheus]
  telemetry:
    metrics:
      readers:
        - pull:
            exporter:
              prometheus: {host: 0.0.0.0, port: 8888, without_type_suffix: true, without_units: true}
