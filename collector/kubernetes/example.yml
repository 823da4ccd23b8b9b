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
      # A Service whose name starts with opscope would otherwise set OPSCOPE_* variables.
      enableServiceLinks: false
      containers:
        - name: server
          image: registry.example.com/chat:1.0
          command: [opscope, run, --host, 0.0.0.0, --port, "9464", --]
          args: [transformers, serve, HuggingFaceTB/SmolLM2-135M-Instruct, --host, 0.0.0.0]
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            # So that spans name their pod, namespace and node.
            - name: OTEL_RESOURCE_ATTRIBUTES
              value: service.instance.id=$(POD_NAME),k8s.pod.name=$(POD_NAME),k8s.namespace.name=$(POD_NAMESPACE),k8s.node.name=$(NODE_NAME)
            - name: OTEL_SERVICE_NAME
              value: chat
            - name: OTEL_EXPORTER_OTLP_ENDPOINT
              value: http://otel-collector:4318
            # The PodMonitor scrapes our metrics, so a push would count them twice. The
            # OpenTelemetry Operator asks for one, with OTEL_METRICS_EXPORTER=otlp. To push
            # instead, turn this on, set OTEL_METRIC_EXPORT_INTERVAL=15000 and delete the PodMonitor.
            - name: OPSCOPE_PUSH_METRICS
              value: "off"
            # Other pods get /metrics and /healthz. `kubectl port-forward` still gets the page.
            - name: OPSCOPE_METRICS_ONLY
              value: "on"
          ports:
            - {name: http, containerPort: 8000}
            - {name: opscope, containerPort: 9464}
          # Stops a rollout whose metrics are not served. Take it out if you set OPSCOPE_ENABLED=0.
          # Not a liveness probe: trouble with our port must never restart a working server.
          startupProbe:
            httpGet: {path: /healthz, port: opscope}
            periodSeconds: 5
            failureThreshold: 60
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
      # So that alerts and dashboards name the pod, and not its address.
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_name], targetLabel: instance}
