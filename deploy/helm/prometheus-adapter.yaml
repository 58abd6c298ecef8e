# Values for the prometheus-adapter chart. They give the autoscalers each pod's queue time.
rules:
  custom:
    - seriesQuery: 'clearspan_queue_duration_seconds_count{namespace!="", pod!=""}'
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name: {matches: ".*", as: clearspan_queue_seconds}
      # This is the largest of three figures:
      # - The mean wait of the pod's calls. The clamp makes an idle pod read 0, and not NaN.
      # - One model's mean wait, if it is over a second, since many quick calls to the pod's other
      #   models would hide it. Its waits must add up to half of the time, so that one late call to
      #   a quiet model adds no pods.
      # - The wait of the oldest queued call, if it has stayed over five seconds for a minute. The
      #   means count only calls that have ended, and a generation may run for minutes.
      metricsQuery: >-
        max by (<<.GroupBy>>) (
        sum by (<<.GroupBy>>) (rate(clearspan_queue_duration_seconds_sum{<<.LabelMatchers>>}[2m]))
        / clamp_min(
        sum by (<<.GroupBy>>) (rate(clearspan_queue_duration_seconds_count{<<.LabelMatchers>>}[2m])),
        0.001)
        or (sum by (<<.GroupBy>>, model) (rate(clearspan_queue_duration_seconds_sum{<<.LabelMatchers>>}[2m])) > 0.5)
        / sum by (<<.GroupBy>>, model) (rate(clearspan_queue_duration_seconds_count{<<.LabelMatchers>>}[2m]))
        > 1
        or min_over_time(clearspan_oldest_queued_seconds{<<.LabelMatchers>>}[1m]) > 5)
