# Values for the prometheus-adapter chart. They give the autoscalers each pod's mean queue time.
rules:
  custom:
    - seriesQuery: 'clearspan_queue_duration_seconds_count{namespace!="", pod!=""}'
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name: {matches: ".*", as: clearspan_queue_seconds}
      # The clamp makes an idle pod read 0, and not NaN.
      metricsQuery: >-
        sum by (<<.GroupBy>>) (rate(clearspan_queue_duration_seconds_sum{<<.LabelMatchers>>}[2m]))
        / clamp_min(
        sum by (<<.GroupBy>>) (rate(clearspan_queue_duration_seconds_count{<<.LabelMatchers>>}[2m])),
        0.001)
