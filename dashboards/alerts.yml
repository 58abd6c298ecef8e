# Prometheus alert rules. `panel` is a path in Grafana, and `runbook` a file in the repository.
groups:
  - name: clearspan
    rules:
      - alert: ClearspanDown
        expr: |
          up == 0
          and on (job, instance) last_over_time(clearspan_process_start_time_seconds[1d])
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."
          panel: /d/clearspan-overview?viewPanel=6
          runbook: dashboards/runbook.md#clearspandown

      # Gateways are judged apart from nodes, since a healthy node may be out of their reach.
      - alert: ClearspanModelDown
        expr: |
          max by (job, model) (
            clearspan_model_up and on (job, instance, model) clearspan_model_info{kind="remote"}
          ) == 0
          or max by (job, model) (
            clearspan_model_up unless on (job, instance, model) clearspan_model_info{kind="remote"}
          ) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No server can serve {{ $labels.model }}."
          panel: /d/clearspan-overview?viewPanel=6
          runbook: dashboards/runbook.md#clearspanmodeldown

      # The last line keeps one failure on a quiet model from paging anyone.
      - alert: ClearspanRequestsFailing
        expr: |
          sum by (job, model) (rate(clearspan_requests_total{outcome="error"}[5m]))
            / sum by (job, model) (rate(clearspan_requests_total[5m])) > 0.05
          and sum by (job, model) (increase(clearspan_requests_total{outcome="error"}[5m])) >= 3
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.model }} fail."
          panel: /d/clearspan-overview?viewPanel=4
          runbook: dashboards/runbook.md#clearspanrequestsfailing

      # A percentile is interpolated in buckets that are up to 2.5 times apart, so it must grow by
      # more than that. The mean is exact. The usual value is what the past week stayed under for
      # 90% of the time, which allows for daily peaks.
      - alert: ClearspanLatencyHigh
        expr: |
          max by (job, model) (
            (
              job_model:clearspan_request_duration_seconds:5m{statistic="mean"}
                / job_model:clearspan_request_duration_seconds:usual > 2
              or
              job_model:clearspan_request_duration_seconds:5m{statistic="p99"}
                / job_model:clearspan_request_duration_seconds:usual > 3
            )
            and job_model:clearspan_request_duration_seconds:5m
              - job_model:clearspan_request_duration_seconds:usual > 0.01
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: 'Requests to {{ $labels.model }} take {{ $value | printf "%.1f" }} times as long as usual.'
          panel: /d/clearspan-overview?viewPanel=3
          runbook: dashboards/runbook.md#clearspanlatencyhigh

      # The wait lets a repository that is polled while its files are being copied try again.
      - alert: ClearspanLoadFailed
        expr: sum by (job, model) (clearspan_model_load_failed) > 0
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} failed to load on {{ $value }} of its servers."
          panel: /d/clearspan-overview?viewPanel=14
          runbook: dashboards/runbook.md#clearspanloadfailed

      # A gateway's calls to a remote model are left out, since it counts the node's queue as
      # execution. Histograms count only calls that have ended, so the second half sees a queue
      # behind calls that run for minutes. Where more calls wait than run, they also wait longer.
      - alert: ClearspanQueueing
        expr: |
          sum by (job, model) (
            rate(clearspan_queue_duration_seconds_sum[5m])
            unless on (job, instance, model) clearspan_model_info{kind="remote"}
          ) / sum by (job, model) (
            rate(clearspan_queue_duration_seconds_count[5m])
            unless on (job, instance, model) clearspan_model_info{kind="remote"}
          ) > 0.25
          and sum by (job, model) (
            rate(clearspan_queue_duration_seconds_sum[5m])
            unless on (job, instance, model) clearspan_model_info{kind="remote"}
          ) > sum by (job, model) (
            rate(clearspan_execute_duration_seconds_sum[5m])
            unless on (job, instance, model) clearspan_model_info{kind="remote"}
          )
          or max by (job, model) (
            clearspan_oldest_queued_seconds > 5
            and on (job, instance, model, version) (
              2 * nv_inference_pending_request_count
                > on (job, instance, model, version) clearspan_open_calls
            )
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Calls to {{ $labels.model }} wait longer than they run."
          panel: /d/clearspan-steps?viewPanel=3
          runbook: dashboards/runbook.md#clearspanqueueing

      - alert: ClearspanGatewayBusy
        expr: |
          rate(clearspan_loop_lag_seconds_sum[5m]) / rate(clearspan_loop_lag_seconds_count[5m])
            > 0.02
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The gateway {{ $labels.instance }} delays every request."
          panel: /d/clearspan-overview?viewPanel=8
          runbook: dashboards/runbook.md#clearspangatewaybusy

      - alert: ClearspanWorkerRestarting
        expr: sum by (job, model) (increase(clearspan_worker_restarts_total[15m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: "The workers of {{ $labels.model }} keep dying."
          panel: /d/clearspan-health?viewPanel=5
          runbook: dashboards/runbook.md#clearspanworkerrestarting

      # A code's series begins at its first finding, which increase() does not see.
      - alert: ClearspanSilentFault
        expr: |
          count by (job, model, code) (
            increase(clearspan_findings_total{code=~"nan_output|bytes_truncated|future_failed|bls_error_ignored|stall|memory_growth"}[15m]) > 0
            or (
              clearspan_findings_total{code=~"nan_output|bytes_truncated|future_failed|bls_error_ignored|stall|memory_growth"}
              unless last_over_time(clearspan_findings_total[1d] offset 15m)
            )
          )
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} has the finding {{ $labels.code }}."
          panel: /d/clearspan-health?viewPanel=2
          runbook: dashboards/runbook.md#clearspansilentfault

      - alert: ClearspanFuturesPilingUp
        expr: |
          sum by (job, instance, model) (clearspan_open_futures)
            > 500 + 20 * sum by (job, instance, model) (clearspan_open_calls)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} has far more tasks and threads than requests."
          panel: /d/clearspan-health?viewPanel=3
          runbook: dashboards/runbook.md#clearspanfuturespilingup

      # Long enough for a new pod to load a large model.
      - alert: ClearspanEndpointsDown
        expr: max by (job, model) (clearspan_endpoints_known - clearspan_endpoints_up) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Some endpoints of the remote model {{ $labels.model }} are not ready."
          panel: /d/clearspan-overview?viewPanel=10
          runbook: dashboards/runbook.md#clearspanendpointsdown

      # The last line keeps one long prompt on a quiet model from alerting.
      - alert: ClearspanFirstTokenSlow
        expr: |
          histogram_quantile(0.9, sum by (job, model, le) (rate(vllm:time_to_first_token_seconds_bucket[5m]))) > 10
          and sum by (job, model) (increase(vllm:time_to_first_token_seconds_count[5m])) >= 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 10% of the requests to {{ $labels.model }} wait over 10 s for their first token."
          panel: /d/clearspan-streams?viewPanel=6
          runbook: dashboards/runbook.md#clearspanfirsttokenslow

      # A full cache alone is well used, and a queue alone may be due to `max_num_seqs`. So the two
      # must meet in one engine.
      - alert: ClearspanKvCachePressure
        expr: |
          max by (job, model) (
            avg_over_time(vllm:kv_cache_usage_perc[5m]) > 0.9
            and avg_over_time(vllm:num_requests_waiting[5m]) >= 1
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests to {{ $labels.model }} wait while its KV cache is {{ $value | humanizePercentage }} full."
          panel: /d/clearspan-streams?viewPanel=9
          runbook: dashboards/runbook.md#clearspankvcachepressure

      - alert: ClearspanKvCacheFull
        expr: sum by (job, model) (rate(vllm:num_preemptions_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} keeps preempting requests."
          panel: /d/clearspan-streams?viewPanel=9
          runbook: dashboards/runbook.md#clearspankvcachefull

      - alert: ClearspanTracesLost
        expr: |
          sum by (job, sink, reason) (
            rate(clearspan_traces_dropped_total{reason!~"store_full|redis_full"}[5m])
          ) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Traces do not reach the {{ $labels.sink }} sink: {{ $labels.reason }}."
          panel: /d/clearspan-overview?viewPanel=9
          runbook: dashboards/runbook.md#clearspantraceslost

  # ClearspanLatencyHigh reads these, since a week of raw buckets would be slow to query.
  # A statistic is left out while it rests on too few requests.
  - name: clearspan-latency
    interval: 1m
    rules:
      - record: job_model:clearspan_request_duration_seconds:5m
        labels: {statistic: mean}
        expr: |
          sum by (job, model) (increase(clearspan_request_duration_seconds_sum{outcome="ok"}[5m]))
            / (sum by (job, model) (increase(clearspan_request_duration_seconds_count{outcome="ok"}[5m])) >= 50)

      - record: job_model:clearspan_request_duration_seconds:5m
        labels: {statistic: p99}
        expr: |
          histogram_quantile(0.99, sum by (job, model, le) (rate(clearspan_request_duration_seconds_bucket{outcome="ok"}[5m])))
          and sum by (job, model) (increase(clearspan_request_duration_seconds_count{outcome="ok"}[5m])) >= 1000

      - record: job_model:clearspan_request_duration_seconds:usual
        expr: |
          quantile_over_time(0.9, job_model:clearspan_request_duration_seconds:5m[7d] offset 1h)
          and count_over_time(job_model:clearspan_request_duration_seconds:5m[7d] offset 1h) >= 60
