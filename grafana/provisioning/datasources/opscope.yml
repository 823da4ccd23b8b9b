apiVersion: 1

datasources:
  - name: Prometheus
    uid: prometheus
    type: prometheus
    access: proxy
    url: http://prometheus:9090
    isDefault: true
    jsonData:
      httpMethod: POST
      # The scrape interval. Grafana sizes the heat maps' columns by it.
      timeInterval: 15s
      prometheusType: Prometheus
      prometheusVersion: 3.1.0
      alertmanagerUid: alertmanager
      exemplarTraceIdDestinations:
        # The browser follows this one, so it names the published port. `$$` is a literal `$`.
        - name: trace_id
          url: http://127.0.0.1:16686/trace/$${__value.raw}
          urlDisplayLabel: Open in Jaeger
        # Grafana words this link as a Tempo query, which its Jaeger data source may not answer.
        - name: trace_id
          datasourceUid: jaeger
          urlDisplayLabel: Open in Explore

  - name: Jaeger
    uid: jaeger
    type: jaeger
    access: proxy
    url: http://jaeger:16686

  - name: Alertmanager
    uid: alertmanager
    type: alertmanager
    access: proxy
    url: http://alertmanager:9093
    jsonData:
      implementation: prometheus
      handleGrafanaManagedAlerts: false
