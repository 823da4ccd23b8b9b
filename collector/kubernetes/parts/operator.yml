# Has the OpenTelemetry Operator instrument the server too, by the namespace's Instrumentation.
# That one's endpoint must take OTLP over HTTP. Our spans then go through the Operator's provider.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: chat
spec:
  template:
    metadata:
      annotations:
        instrumentation.opentelemetry.io/inject-python: "true"
    spec:
      containers:
        - name: server
          env:
            # The Operator gives its Instrumentation's endpoint only to a container that has none.
            - name: OTEL_EXPORTER_OTLP_ENDPOINT
              $patch: delete
