# Over config.yml: accepted spans wait on disk until Jaeger takes them, even across a crash.
# Metrics need no queue, since each push carries the totals.
extensions:
  file_storage:
    directory: /var/lib/otelcol/queue
    create_directory: true
    fsync: true

exporters:
  otlp_grpc:
    sending_queue:
      storage: file_storage
      queue_size: 2000000
    retry_on_failure:
      max_elapsed_time: 0 # never give up

service:
  extensions: [health_check, file_storage]
