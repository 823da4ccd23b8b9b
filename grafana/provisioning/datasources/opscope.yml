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
      # An exemplar's links belong to the data source, so copy these to a Grafana of your own. Its
      # Prometheus needs --enable-feature=exemplar-storage. For Tempo, use Grafana's internal link.
      exemplarTraceIdDestinations:
        # The browser follows this one, so it names the published port. `$$` is a literal `$`.
        - name: trace_id
          url: http://127.0.0.1:16686/trace/$${__value.raw}
          urlDisplayLabel: Open in Jaeger
        # Given `datasourceUid`, Grafana would write a Tempo query, which Jaeger's data source ignores.
        - name: trace_id
          url: /explore?schemaVersion=1&panes=%7B%22a%22:%7B%22datasource%22:%22jaeger%22,%22queries%22:%5B%7B%22refId%22:%22A%22,%22datasource%22:%7B%22type%22:%22jaeger%22,%22uid%22:%22jaeger%22%7D,%22query%22:%22$${__value.raw}%22%7D%5D%7D%7D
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
