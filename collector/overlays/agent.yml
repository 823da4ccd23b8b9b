# Over config.yml, on each node of a fleet: all spans of a trace go to one gateway, and metrics go
# straight to remote write, so that each series has one writer. Put in your gateways' and your
# Prometheus's addresses.
exporters:
  load_balancing:
    routing_key: traceID
    protocol:
      otlp:
        tls:
          insecure: true
    resolver:
      # On Kubernetes, name a headless Service instead: `dns: {hostname: NAME}`.
      static:
        hostnames: [gateway-1:4317, gateway-2:4317]
  prometheus_remote_write:
    http:
      endpoint: http://prometheus:9090/api/v1/write
    disable_scope_info: true
    translation_strategy: UnderscoreEscapingWithSuffixes

service:
  pipelines:
    traces:
      exporters: [load_balancing]
    metrics:
      exporters: [prometheus_remote_write]
