# A model server, scraped by the Prometheus Operator and sending spans to a Collector. Put in your
# image, which has otel-opscope installed, your command, and your Collector's address.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: chat
spec:
  replicas: 3
  selector:
    matchLabels:
      app.kubernetes.io/name: chat
  template:
    metadata:
      labels:
        app.kubernetes.io/name: chat
    spec:
      containers:
        - name: server
          image: registry.example.com/chat:1.0
          command: [opscope, run, --host, 0.0.0.0, --port, "9464", --]
          args: [transformers, serve, HuggingFaceTB/SmolLM2-135M-Instruct, --host, 0.0.0.0]
          env:
            - name: OTEL_SERVICE_NAME
              value: chat
            - name: OTEL_EXPORTER_OTLP_ENDPOINT
              value: http://otel-collector:4318
          ports:
            - {name: http, containerPort: 8000}
            - {name: opscope, containerPort: 9464}
          readinessProbe:
            httpGet: {path: /health, port: http}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: chat
spec:
  # History belongs to the job, so its name must not change in a rollout.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      app.kubernetes.io/name: chat
  podMetricsEndpoints:
    - port: opscope
      interval: 15s
