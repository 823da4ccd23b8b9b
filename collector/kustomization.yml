# `kubectl apply -k collector`. docs/guides/kubernetes.md is the manual.
# This file is here, and not in kubernetes/, since it may read only the files below it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

# The cluster needs the Prometheus Operator, and a Grafana whose sidecar watches this namespace.
# Exemplars need `exemplar-storage` in Prometheus's `enableFeatures`. With a Collector of your own,
# `kubectl apply -f collector/kubernetes` takes only the server and the rules.
resources:
  - kubernetes/parts/collector.yml
  - kubernetes/prometheus-rule.yml
  - kubernetes/example.yml
  - ../grafana/dashboards

configMapGenerator:
  - name: opscope-collector
    files: [config.yml]

# kube-prometheus-stack takes only the monitors and rules that name its Helm release.
# labels:
#   - pairs: {release: kube-prometheus-stack}

patches:
  - path: kubernetes/parts/addresses.yml
  # - path: kubernetes/parts/attach.yml # for an image that lacks otel-opscope
  # - path: kubernetes/parts/operator.yml # beside the OpenTelemetry Operator
