# Thresholds are in thresholds.yml, and the runbook is docs/guides/alerts.md.
# An alert on a 5-minute rate waits 6 minutes, so that one slow moment cannot fire it.
groups:
  - name: opscope-alerts
    interval: 30s
    rules:
      - alert: OpscopeTokenRateLow
        expr: |
          instance:opscope_sequence_tokens:rate5m
            < on (model) group_left opscope:threshold:token_rate_floor{model!=""}
          or (instance:opscope_sequence_tokens:rate5m unless on (model) opscope:threshold:token_rate_floor{model!=""})
            < scalar(opscope:threshold:token_rate_floor{model=""})
        for: 6m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.model }} on {{ $labels.instance }}{{ with printf "instance:opscope_place:info{job=%q,instance=%q}" $labels.job $labels.instance | query }} ({{ . | first | label "place" }}){{ end }} gives each sequence {{ printf "%.3g" $value }} tok/s, under its floor'
          runbook: docs/guides/alerts.md#opscopetokenratelow
          runbook_url: '{{ range query "opscope:grafana" }}{{ .Labels.url }}{{ end }}/d/opscope-runbook?viewPanel=1'
          dashboard_url: &what-changed '{{ range query "opscope:grafana" }}{{ .Labels.url }}{{ end }}/d/opscope-overview?var-job={{ urlquery $labels.job }}&var-model={{ urlquery (or $labels.model "$__all") }}&var-baseline=1h'

      - alert: OpscopeTokenRateDropped
        expr: job:opscope_slowdown:rate5m > scalar(opscope:threshold:job_slowdown)
        for: 6m
        keep_firing_for: 5m
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.model }} in {{ $labels.job }} takes {{ printf "%.1f" $value }} times its usual time for a token at this load'
          runbook: docs/guides/alerts.md#opscopetokenratedropped
          runbook_url: '{{ range query "opscope:grafana" }}{{ .Labels.url }}{{ end }}/d/opscope-runbook?viewPanel=2'
          dashboard_url: *what-changed

      # Requests under a name that has no steps are content with any model's progress.
      - alert: OpscopeGenerationStalled
        expr: |
          min by (namespace, job, instance, model) (
            opscope_requests_active > 0 and min_over_time(opscope_requests_active[2m]) > 0 and opscope_requests_active offset 2m > 0
          )
          and on (namespace, job, instance) changes(opscope_uptime_seconds[2m]) > 0
          unless instance:opscope_progress:present2m
          unless on (namespace, job, instance, model) (
            opscope_requests_active unless on (namespace, job, instance, model) opscope_step_running_seconds
          ) * on (namespace, job, instance) group_left () group without (model) (instance:opscope_progress:present2m)
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.model }} on {{ $labels.instance }}{{ with printf "instance:opscope_place:info{job=%q,instance=%q}" $labels.job $labels.instance | query }} ({{ . | first | label "place" }}){{ end }} has requests in flight ({{ $value }}) and makes no tokens'
          runbook: docs/guides/alerts.md#opscopegenerationstalled
          runbook_url: '{{ range query "opscope:grafana" }}{{ .Labels.url }}{{ end }}/d/opscope-runbook?viewPanel=3'
          dashboard_url: *what-changed

      # With no floor, only a decode step is regular enough to judge by time per call alone.
      # The last two conditions clear a brick that is no slower than the rest, or that the host held up.
      - alert: OpscopeBrickRegressed
        expr: |
          job_brick:opscope_call_slowdown:rate5m > scalar(opscope:threshold:brick_slowdown)
          and (
            job_brick:opscope_floor_slowdown:rate5m > scalar(opscope:threshold:brick_slowdown)
            or (job_brick:opscope_call_slowdown:rate5m{step="decode"} unless job_brick:opscope_floor_slowdown:rate5m)
          )
          and job_brick:opscope_extra_seconds:rate5m
            / on (namespace, job, model) group_left sum by (namespace, job, model) (step:opscope_seconds:rate5m)
            > scalar(opscope:threshold:brick_share)
          and on (namespace, job, model, step)
            sum by (namespace, job, model, step) (increase(opscope_steps_detailed_total[5m])) >= scalar(opscope:threshold:detailed_steps)
          unless job_brick:opscope_call_slowdown:rate5m / ignoring (brick) group_left job_step:opscope_common_slowdown:rate5m
            <= scalar(opscope:threshold:brick_slowdown)
          unless job_brick:opscope_extra_seconds:rate5m * scalar(opscope:threshold:host_share)
            < on (namespace, job) group_left () (job:opscope_host_share:rate5m - job:opscope_host_share:usual7d)
              * sum by (namespace, job) (instance:opscope_working_seconds:rate5m)
        for: 6m
        keep_firing_for: 5m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.brick }} takes {{ printf "%.1f" $value }} times its usual time in {{ $labels.step }} steps of {{ $labels.model }}'
          runbook: docs/guides/alerts.md#opscopebrickregressed
          runbook_url: '{{ range query "opscope:grafana" }}{{ .Labels.url }}{{ end }}/d/opscope-runbook?viewPanel=4'
          dashboard_url: *what-changed

      - alert: OpscopeSlowReplica
        expr: |
          instance:opscope_slowdown:rate5m
            / ignoring (instance) group_left quantile without (instance) (0.5, instance:opscope_slowdown:rate5m)
            > scalar(opscope:threshold:replica_slowdown)
        for: 6m
        keep_firing_for: 5m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.instance }}{{ with printf "instance:opscope_place:info{job=%q,instance=%q}" $labels.job $labels.instance | query }} ({{ . | first | label "place" }}){{ end }} is {{ printf "%.1f" $value }} times slower than the median replica of {{ $labels.model }}'
          runbook: docs/guides/alerts.md#opscopeslowreplica
          runbook_url: '{{ range query "opscope:grafana" }}{{ .Labels.url }}{{ end }}/d/opscope-runbook?viewPanel=5'
          dashboard_url: *what-changed

      # By whole steps, which is all that an instrumented model gives, or by phases.
      - alert: OpscopeEncodeBound
        expr: |
          job_step:opscope_gap_seconds:rate5m
            / sum by (namespace, job, model, step) (rate(opscope_step_gpu_known_seconds_total[5m]))
            > scalar(opscope:threshold:gap_share)
          and sum by (namespace, job, model, step) (rate(opscope_step_encode_seconds_total[5m]))
            / job_step:opscope_gap_seconds:rate5m
            > scalar(opscope:threshold:encode_share)
          or sum without (phase) (job_phase:opscope_gap_seconds:rate5m)
            / sum without (phase) (job_phase:opscope_seconds:rate5m and job_phase:opscope_gap_seconds:rate5m)
            > scalar(opscope:threshold:gap_share)
          and sum by (namespace, job, model, step) (rate(opscope_thunk_encode_duration_seconds_sum[5m]))
            / sum without (phase) (job_phase:opscope_gap_seconds:rate5m)
            > scalar(opscope:threshold:encode_share)
        for: 15m
        labels:
          severity: info
        annotations:
          summary: 'The GPU waits for {{ humanizePercentage $value }} of {{ $labels.step }} steps of {{ $labels.model }}, mostly while the host issues ops'
          runbook: docs/guides/alerts.md#opscopeencodebound
          runbook_url: '{{ range query "opscope:grafana" }}{{ .Labels.url }}{{ end }}/d/opscope-runbook?viewPanel=6'
          dashboard_url: *what-changed

      - alert: OpscopeTelemetryMissing
        expr: last_over_time(job:opscope_instances:alive[1d]) unless job:opscope_instances:alive
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: 'No instance of {{ $labels.job }} is reporting'
          runbook: docs/guides/alerts.md#opscopetelemetrymissing
          runbook_url: '{{ range query "opscope:grafana" }}{{ .Labels.url }}{{ end }}/d/opscope-runbook?viewPanel=7'
          dashboard_url: *what-changed

      - alert: OpscopeDataDropped
        expr: instance:opscope_dropped:increase10m > scalar(opscope:threshold:dropped_items)
        for: 5m
        labels:
          severity: info
        annotations:
          summary: '{{ $labels.instance }}{{ with printf "instance:opscope_place:info{job=%q,instance=%q}" $labels.job $labels.instance | query }} ({{ . | first | label "place" }}){{ end }} is dropping data: {{ $labels.what }}, {{ $labels.reason }}'
          runbook: docs/guides/alerts.md#opscopedatadropped
          runbook_url: '{{ range query "opscope:grafana" }}{{ .Labels.url }}{{ end }}/d/opscope-runbook?viewPanel=8'
          dashboard_url: *what-changed
