# Over config.yml, behind the agents: keeps or drops each trace as a whole. It keeps every trace
# with a step or an error in its first 30 s, and a tenth of the rest.
processors:
  tail_sampling:
    decision_wait: 30s
    # A request's span can come minutes after its steps', and must share their fate.
    decision_cache:
      sampled_cache_size: 500000
      non_sampled_cache_size: 500000
    policies:
      # Traced steps are rare already, and exemplars point at them.
      - name: steps
        type: string_attribute
        string_attribute: {key: opscope.kind, values: [step]}
      - name: errors
        type: status_code
        status_code: {status_codes: [ERROR]}
      - name: the-rest
        type: probabilistic
        probabilistic: {sampling_percentage: 10}

service:
  pipelines:
    traces:
      processors: [memory_limiter, tail_sampling]
