# Jaeger on one node, with two days of traces on disk.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: 0.0.0.0:4317

exporters:
  jaeger_storage_exporter:
    trace_storage: disk

extensions:
  jaeger_storage:
    backends:
      disk:
        badger:
          ephemeral: false
          # /tmp is the one folder of Jaeger's image that its user can write to.
          directories: {keys: /tmp/jaeger/keys, values: /tmp/jaeger/values}
          ttl: {spans: 48h}
  jaeger_query:
    storage: {traces: disk}
    enable_tracing: false # of its own queries
    http:
      endpoint: 0.0.0.0:16686
    grpc:
      endpoint: 0.0.0.0:16685

service:
  extensions: [jaeger_storage, jaeger_query]
  pipelines:
    traces:
      receivers: [otlp]
      exporters: [jaeger_storage_exporter]
  telemetry:
    metrics:
      level: none
