# Generated from collector/rules by `python -m collector.local.prometheus_rule`.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: opscope
spec:
  groups:
    - name: opscope-thresholds
      interval: 30s
      rules:
        # Tok/s for each decoding sequence. For one model's own floor, repeat this rule with
        # `labels: {model: NAME}`.
        - record: opscope:threshold:token_rate_floor
          expr: vector(5)

        # How many times slower than usual, at like load, a job, a brick or a replica may be. Load
        # alone can explain up to 1.41.
        - record: opscope:threshold:job_slowdown
          expr: vector(1.5)
        - record: opscope:threshold:brick_slowdown
          expr: vector(1.5)
        - record: opscope:threshold:replica_slowdown
          expr: vector(1.5)

        # The share of step time that a brick's slowdown must take.
        - record: opscope:threshold:brick_share
          expr: vector(0.05)

        # A brick is not blamed if the host has newly taken this share of the brick's extra time.
        - record: opscope:threshold:host_share
          expr: vector(0.5)

        # Detailed steps in 5 minutes, over a job, below which bricks are not judged.
        - record: opscope:threshold:detailed_steps
          expr: vector(5)

        # Readings, 2 minutes apart, that make a load's history long enough to judge by.
        - record: opscope:threshold:history_readings
          expr: vector(3)

        # How long a step that reads a prompt may run before it counts as a stall.
        - record: opscope:threshold:prefill_seconds
          expr: vector(600)

        # Encode-bound: the gap is more than this share of wall time, and thunks of the gap.
        - record: opscope:threshold:gap_share
          expr: vector(0.5)
        - record: opscope:threshold:encode_share
          expr: vector(0.5)

        # Items of one kind that an instance may drop in 10 minutes.
        - record: opscope:threshold:dropped_items
          expr: vector(0)

        # Where the alerts' links lead.
        - record: opscope:grafana
          expr: vector(1)
          labels:
            url: http://localhost:3000

    - name: opscope-speed
      interval: 30s
      rules:
        - record: step:opscope_steps:rate5m
          expr: sum by (namespace, job, instance, model, step) (rate(opscope_step_duration_seconds_count[5m])) > 0
        - record: step:opscope_seconds:rate5m
          expr: sum by (namespace, job, instance, model, step) (rate(opscope_step_duration_seconds_sum[5m])) > 0
        - record: step:opscope_sequences:rate5m
          expr: sum by (namespace, job, instance, model, step) (rate(opscope_step_sequences_total[5m])) > 0

        # A step advances each of its sequences by one token, or by several if drafts are accepted.
        - record: step:opscope_advances:rate5m
          expr: |
            step:opscope_steps:rate5m
              * (sum by (namespace, job, instance, model, step) (rate(opscope_tokens_total{step="decode", type="output"}[5m])) > 0)
              / step:opscope_sequences:rate5m
            or step:opscope_steps:rate5m

        # A model's time between steps, shared evenly among its steps.
        - record: step:opscope_between_seconds:rate5m
          expr: |
            step:opscope_steps:rate5m * ignoring (step) group_left () (
              sum by (namespace, job, instance, model) (rate(opscope_between_steps_seconds_total[5m]))
                / sum without (step) (step:opscope_steps:rate5m)
            )
            or 0 * step:opscope_steps:rate5m

        - record: instance:opscope_sequence_tokens:rate5m
          expr: |
            sum without (step) (step:opscope_advances:rate5m{step=~"decode|mixed"})
              / sum without (step) (step:opscope_seconds:rate5m{step=~"decode|mixed|draft"} + step:opscope_between_seconds:rate5m)

        # Always 1. Its labels are a mean step's computed tokens and context, to the nearest power of
        # √2, or 0 if unknown. Two loads are alike if both labels are the same.
        - record: step:opscope_load:info
          expr: |
            count_values without () ("batch", round(2 ^ (round(2 * log2(
              (
                (step:opscope_sequences:rate5m or 0 * step:opscope_steps:rate5m)
                + (
                  sum by (namespace, job, instance, model, step) (rate(opscope_tokens_total{type="input"}[5m]))
                  or 0 * step:opscope_steps:rate5m
                )
                - (
                  sum by (namespace, job, instance, model, step) (rate(opscope_cached_tokens_total[5m]))
                  or 0 * step:opscope_steps:rate5m
                )
              ) / step:opscope_steps:rate5m
            )) / 2), 0.1))
            * ignoring (batch, context) group_left (context)
            count_values without () ("context", round(2 ^ (round(2 * log2(
              (
                sum by (namespace, job, instance, model, step) (rate(opscope_step_context_tokens_total[5m]))
                or 0 * step:opscope_steps:rate5m
              ) / step:opscope_steps:rate5m
            )) / 2), 0.1))

        - record: step:opscope_seconds_per_advance:rate5m
          expr: |
            step:opscope_seconds:rate5m{step=~"decode|mixed"} / step:opscope_advances:rate5m
              * ignoring (batch, context) group_right step:opscope_load:info
        - record: step:opscope_between_seconds_per_advance:rate5m
          expr: |
            step:opscope_between_seconds:rate5m{step=~"decode|mixed"} / step:opscope_advances:rate5m
              * ignoring (batch, context) group_right step:opscope_load:info

        # Each slowdown is the time taken, over the time that the same work usually takes.
        - record: step:opscope_usual_seconds:rate5m
          expr: |
            sum without (batch, context) (
              step:opscope_advances:rate5m
                * ignoring (batch, context) group_right step:opscope_load:info
                * ignoring (instance) group_left load:opscope_seconds_per_advance:median7d
            )
        - record: step:opscope_usual_between_seconds:rate5m
          expr: |
            sum without (batch, context) (
              step:opscope_advances:rate5m
                * ignoring (batch, context) group_right step:opscope_load:info
                * ignoring (instance) group_left load:opscope_between_seconds_per_advance:median7d
            )
        # Time between steps has a history of its own, which is the shorter one after an upgrade.
        - record: instance:opscope_judged_seconds:rate5m
          expr: |
            sum without (step) ((
              step:opscope_seconds:rate5m + (step:opscope_between_seconds:rate5m and step:opscope_usual_between_seconds:rate5m)
              or step:opscope_seconds:rate5m
            ) and step:opscope_usual_seconds:rate5m)
        - record: instance:opscope_usual_seconds:rate5m
          expr: |
            sum without (step) (
              step:opscope_usual_seconds:rate5m + step:opscope_usual_between_seconds:rate5m or step:opscope_usual_seconds:rate5m
            )
        - record: instance:opscope_slowdown:rate5m
          expr: instance:opscope_judged_seconds:rate5m / instance:opscope_usual_seconds:rate5m
        - record: job:opscope_slowdown:rate5m
          expr: |
            sum without (instance) (instance:opscope_judged_seconds:rate5m)
              / sum without (instance) (instance:opscope_usual_seconds:rate5m)

        - record: instance:opscope_working_seconds:rate5m
          expr: sum without (model, step) (step:opscope_seconds:rate5m + step:opscope_between_seconds:rate5m)
        # Steps wait for the GIL at most while they are off a core and other Python threads are on one.
        - record: instance:opscope_gil_seconds:rate5m
          expr: |
            min by (namespace, job, instance) (
              clamp_min(instance:opscope_working_seconds:rate5m
                - sum by (namespace, job, instance) (rate(opscope_host_seconds_total{state=~"running|waiting_for_cpu"}[5m])), 0)
              or sum by (namespace, job, instance, threads) (rate(opscope_host_other_threads_seconds_total{threads="python"}[5m]))
            )
        # The share of working time that the host took. Of evidence that overlaps, the largest counts.
        - record: job:opscope_host_share:rate5m
          expr: |
            clamp_max(sum by (namespace, job) (
              (
                max by (namespace, job, instance) (
                  rate(opscope_host_seconds_total{state=~"waiting_for_cpu|throttled"}[5m])
                  or rate(opscope_host_other_threads_seconds_total{threads="native", state="waiting_for_cpu"}[5m])
                  or rate(opscope_host_stolen_seconds_total[5m])
                )
                or label_replace(max by (namespace, job, instance) (
                  rate(opscope_host_seconds_total{state="gc"}[5m]) or instance:opscope_gil_seconds:rate5m
                ), "held_by", "python", "", "")
              ) and on (namespace, job, instance) instance:opscope_working_seconds:rate5m
            ) / sum by (namespace, job) (instance:opscope_working_seconds:rate5m), 1)

        # A sampled brick is judged by what was measured, and not by what was predicted for other steps.
        # An InclusiveFunction's time contains other bricks', so it would be blamed for theirs.
        - record: brick:opscope_seconds:rate5m
          expr: |
            ((
              sum by (namespace, job, instance, model, step, brick, clock) (rate(opscope_brick_measured_seconds_total{category!="InclusiveFunction"}[5m]))
              or sum by (namespace, job, instance, model, step, brick, clock) (rate(opscope_brick_duration_seconds_sum{category!="InclusiveFunction"}[5m]))
            ) > 0) * ignoring (brick, clock, batch, context) group_left (batch, context) step:opscope_load:info
        - record: brick:opscope_seconds_per_call:rate5m
          expr: |
            brick:opscope_seconds:rate5m / ignoring (batch, context) group_left () ((
              sum by (namespace, job, instance, model, step, brick, clock) (rate(opscope_brick_measured_calls_total{category!="InclusiveFunction"}[5m]))
              or sum by (namespace, job, instance, model, step, brick, clock) (rate(opscope_brick_duration_seconds_count{category!="InclusiveFunction"}[5m]))
            ) > 0)
        - record: brick:opscope_seconds_per_floor:rate5m
          expr: |
            (
              sum by (namespace, job, instance, model, step, brick, clock) (rate(opscope_brick_measured_seconds_total{category!="InclusiveFunction"}[5m]))
              or sum by (namespace, job, instance, model, step, brick, clock) (rate(opscope_brick_costed_seconds_total{category!="InclusiveFunction"}[5m]))
            ) / ((
              sum by (namespace, job, instance, model, step, brick, clock) (rate(opscope_brick_measured_floor_seconds_total{category!="InclusiveFunction"}[5m]))
              or sum by (namespace, job, instance, model, step, brick, clock) (rate(opscope_brick_floor_seconds_total{category!="InclusiveFunction"}[5m]))
            ) > 0) * ignoring (brick, clock, batch, context) group_left (batch, context) step:opscope_load:info

        - record: job_brick:opscope_judged_seconds:rate5m
          expr: |
            sum without (instance, batch, context) (
              brick:opscope_seconds:rate5m and ignoring (instance) load:opscope_brick_seconds_per_call:median7d
            )
        - record: job_brick:opscope_call_slowdown:rate5m
          expr: |
            job_brick:opscope_judged_seconds:rate5m / sum without (instance, batch, context) (
              brick:opscope_seconds:rate5m / brick:opscope_seconds_per_call:rate5m
                * ignoring (instance) group_left load:opscope_brick_seconds_per_call:median7d
            )
        - record: job_brick:opscope_floor_slowdown:rate5m
          expr: |
            sum without (instance, batch, context) (
              brick:opscope_seconds:rate5m and brick:opscope_seconds_per_floor:rate5m
                and ignoring (instance) load:opscope_brick_seconds_per_floor:median7d
            ) / sum without (instance, batch, context) (
              brick:opscope_seconds:rate5m / brick:opscope_seconds_per_floor:rate5m
                * ignoring (instance) group_left load:opscope_brick_seconds_per_floor:median7d
            )
        # How much slower even the least changed of four or more bricks are. No one of them is to blame for that.
        - record: job_step:opscope_common_slowdown:rate5m
          expr: |
            clamp_min(quantile by (namespace, job, model, step, clock) (0.25, job_brick:opscope_call_slowdown:rate5m), 1)
              and count by (namespace, job, model, step, clock) (job_brick:opscope_call_slowdown:rate5m) >= 4
        - record: job_brick:opscope_extra_seconds:rate5m
          expr: job_brick:opscope_judged_seconds:rate5m * clamp_min(1 - 1 / job_brick:opscope_call_slowdown:rate5m, 0)

    # History has no instance label, so it outlives a rollout. Nothing is added to it while an alert
    # is pending or firing, so a fault does not become the usual speed.
    - name: opscope-history
      interval: 2m
      rules:
        - record: load:opscope_seconds_per_advance:healthy
          expr: |
            quantile without (instance) (0.5,
              step:opscope_seconds_per_advance:rate5m
                unless on (namespace, job, model) ALERTS{alertname="OpscopeTokenRateDropped"}
                unless on (namespace, job, instance, model) ALERTS{alertname="OpscopeSlowReplica"}
            )
        - record: load:opscope_between_seconds_per_advance:healthy
          expr: |
            quantile without (instance) (0.5,
              step:opscope_between_seconds_per_advance:rate5m
                unless on (namespace, job, model) ALERTS{alertname="OpscopeTokenRateDropped"}
                unless on (namespace, job, instance, model) ALERTS{alertname="OpscopeSlowReplica"}
            )
        - record: load:opscope_brick_seconds_per_call:healthy
          expr: |
            quantile without (instance) (0.5, brick:opscope_seconds_per_call:rate5m)
              unless on (namespace, job, model, brick) ALERTS{alertname="OpscopeBrickRegressed"}
        - record: load:opscope_brick_seconds_per_floor:healthy
          expr: |
            quantile without (instance) (0.5, brick:opscope_seconds_per_floor:rate5m)
              unless on (namespace, job, model, brick) ALERTS{alertname="OpscopeBrickRegressed"}

        - record: load:opscope_seconds_per_advance:median7d
          expr: |
            quantile_over_time(0.5, load:opscope_seconds_per_advance:healthy[7d])
              and count_over_time(load:opscope_seconds_per_advance:healthy[7d]) >= scalar(opscope:threshold:history_readings)
        - record: load:opscope_between_seconds_per_advance:median7d
          expr: |
            quantile_over_time(0.5, load:opscope_between_seconds_per_advance:healthy[7d])
              and count_over_time(load:opscope_between_seconds_per_advance:healthy[7d]) >= scalar(opscope:threshold:history_readings)
        - record: load:opscope_brick_seconds_per_call:median7d
          expr: |
            quantile_over_time(0.5, load:opscope_brick_seconds_per_call:healthy[7d])
              and count_over_time(load:opscope_brick_seconds_per_call:healthy[7d]) >= scalar(opscope:threshold:history_readings)
        - record: load:opscope_brick_seconds_per_floor:median7d
          expr: |
            quantile_over_time(0.5, load:opscope_brick_seconds_per_floor:healthy[7d])
              and count_over_time(load:opscope_brick_seconds_per_floor:healthy[7d]) >= scalar(opscope:threshold:history_readings)
        # The lower quartile, so that a lasting fault becomes usual for the bricks before it does here.
        - record: job:opscope_host_share:usual7d
          expr: quantile_over_time(0.25, job:opscope_host_share:rate5m[7d])

    - name: opscope-health
      interval: 30s
      rules:
        # A Collector serves a dead process's last values for 5 minutes, but its uptime stands still.
        - record: job:opscope_instances:alive
          expr: count by (namespace, job) (changes(opscope_uptime_seconds[2m]) > 0)

        # A pushed instance may be any id. The resource that came with it says where it runs.
        - record: instance:opscope_place:info
          expr: |
            group by (namespace, job, instance, place) (
              (
                label_replace(target_info{k8s_pod_name!=""}, "place", "pod $1", "k8s_pod_name", "(.+)")
                or label_replace(target_info{k8s_pod_name="", host_name!=""}, "place", "host $1", "host_name", "(.+)")
              ) and on (job, instance) opscope_uptime_seconds
            )

        # Tokens, finished steps of a kind that need not make any, or a prompt still being read.
        - record: instance:opscope_progress:present2m
          expr: |
            group by (namespace, job, instance, model) (
              changes(opscope_tokens_total[2m]) > 0
              or (opscope_tokens_total unless opscope_tokens_total offset 2m)
              or changes(opscope_step_duration_seconds_count{step!~"decode|mixed|draft"}[2m]) > 0
              or (opscope_step_running_seconds{step!~"decode|draft"} > 0) < scalar(opscope:threshold:prefill_seconds)
            )

        - record: job_step:opscope_gap_seconds:rate5m
          expr: sum by (namespace, job, model, step) (rate(opscope_step_gap_seconds_total[5m])) > 0

        # GPU time may be known for only some calls of a phase, so its share is scaled up to all.
        - record: job_phase:opscope_seconds:rate5m
          expr: sum by (namespace, job, model, step, phase) (rate(opscope_phase_duration_seconds_sum[5m])) > 0
        - record: job_phase:opscope_gap_seconds:rate5m
          expr: |
            job_phase:opscope_seconds:rate5m
              * sum by (namespace, job, model, step, phase) (rate(opscope_phase_gap_seconds_sum[5m]))
              / (sum by (namespace, job, model, step, phase) (rate(opscope_phase_gap_seconds_sum[5m]) + rate(opscope_phase_gpu_seconds_sum[5m])) > 0)

        # A series is born with its first drops already in it, which increase() does not see. They
        # are recent if the process is, or if it was reporting without them before. What is
        # left out to keep the budget is no fault, nor is a step whose detail is put off to a later one.
        - record: instance:opscope_dropped:increase10m
          expr: |
            sum by (namespace, job, instance, what, reason) (
              (opscope_dropped_total{what!~"link|recorded_call", reason!~"sampled|calibrating|busy"} unless opscope_dropped_total offset 10m)
                and on (namespace, job, instance) (opscope_uptime_seconds offset 10m or opscope_uptime_seconds < 600)
              or increase(opscope_dropped_total{what!~"link|recorded_call", reason!~"sampled|calibrating|busy"}[10m])
            )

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
