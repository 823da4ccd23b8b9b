# `kubectl apply -k collector`. docs/guides/kubernetes.md is the manual.
# This file is here, and not in kubernetes/, since it may read only the files below it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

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
