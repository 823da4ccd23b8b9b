# All that an operator sets. docs/guides/alerts.md says how each alert uses it.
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
