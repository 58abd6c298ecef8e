# promtool test rules dashboards/alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: a server that went away, but not a live one or another program
    interval: 1m
    input_series:
      - series: up{job="j", instance="gone"}
        values: 1x5 0x25
      - series: clearspan_process_start_time_seconds{job="j", instance="gone"}
        values: 1x5 stale
      - series: up{job="j", instance="live"}
        values: 1x30
      - series: clearspan_process_start_time_seconds{job="j", instance="live"}
        values: 1x30
      - series: up{job="j", instance="other"}
        values: 0x30
    alert_rule_test:
      - {alertname: ClearspanDown, eval_time: 7m, exp_alerts: []}
      - alertname: ClearspanDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: j, instance: gone, severity: critical}
            exp_annotations:
              summary: "gone does not answer scrapes."
              panel: /d/clearspan-overview?viewPanel=6
              runbook: dashboards/runbook.md#clearspandown

  - name: a model that is down everywhere, but not on one replica
    interval: 1m
    input_series:
      - series: clearspan_model_up{job="j", model="dead", instance="a"}
        values: 1x5 0x25
      - series: clearspan_model_up{job="j", model="limping", instance="a"}
        values: 0x30
      - series: clearspan_model_up{job="j", model="limping", instance="b"}
        values: 1x30
    alert_rule_test:
      - {alertname: ClearspanModelDown, eval_time: 7m, exp_alerts: []}
      - alertname: ClearspanModelDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: j, model: dead, severity: critical}
            exp_annotations:
              summary: "No server can serve dead."
              panel: /d/clearspan-overview?viewPanel=6
              runbook: dashboards/runbook.md#clearspanmodeldown

  - name: a healthy node that no gateway can reach, but not one that some gateway can
    interval: 1m
    input_series:
      - {series: 'clearspan_model_up{job="j", model="cut_off", instance="node"}', values: 1x30}
      - {series: 'clearspan_model_up{job="j", model="cut_off", instance="a"}', values: 0x30}
      - {series: 'clearspan_model_info{job="j", model="cut_off", instance="a", kind="remote"}', values: 1x30}
      - {series: 'clearspan_model_up{job="j", model="reached", instance="node"}', values: 1x30}
      - {series: 'clearspan_model_up{job="j", model="reached", instance="a"}', values: 0x30}
      - {series: 'clearspan_model_up{job="j", model="reached", instance="b"}', values: 1x30}
      - {series: 'clearspan_model_info{job="j", model="reached", instance="a", kind="remote"}', values: 1x30}
      - {series: 'clearspan_model_info{job="j", model="reached", instance="b", kind="remote"}', values: 1x30}
    alert_rule_test:
      - alertname: ClearspanModelDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: j, model: cut_off, severity: critical}
            exp_annotations:
              summary: "No server can serve cut_off."
              panel: /d/clearspan-overview?viewPanel=6
              runbook: dashboards/runbook.md#clearspanmodeldown

  - name: the server's errors, but not clients' faults or a rare failure
    interval: 1m
    input_series:
      - series: clearspan_requests_total{job="j", model="bad", outcome="ok"}
        values: 0+90x30
      - series: clearspan_requests_total{job="j", model="bad", outcome="error"}
        values: 0+10x30
      - series: clearspan_requests_total{job="j", model="abused", outcome="invalid"}
        values: 0+50x30
      - series: clearspan_requests_total{job="j", model="abused", outcome="ok"}
        values: 0+50x30
      - series: clearspan_requests_total{job="j", model="abused", outcome="error"}
        values: 0+1x30
      - series: clearspan_requests_total{job="j", model="quiet", outcome="error"}
        values: 0x3 1x3 2x3 3x3 4x3
    alert_rule_test:
      - {alertname: ClearspanRequestsFailing, eval_time: 3m, exp_alerts: []}
      - alertname: ClearspanRequestsFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: j, model: bad, severity: critical}
            exp_annotations:
              summary: "10% of the requests to bad fail."
              panel: /d/clearspan-overview?viewPanel=4
              runbook: dashboards/runbook.md#clearspanrequestsfailing

  - name: a long queue, but not one that is short beside the work, or short outright
    interval: 1m
    input_series:
      - series: clearspan_queue_duration_seconds_sum{job="j", model="short_handed"}
        values: 0+100x30
      - series: clearspan_queue_duration_seconds_count{job="j", model="short_handed"}
        values: 0+100x30
      - series: clearspan_execute_duration_seconds_sum{job="j", model="short_handed"}
        values: 0+10x30
      - series: clearspan_queue_duration_seconds_sum{job="j", model="heavy"}
        values: 0+100x30
      - series: clearspan_queue_duration_seconds_count{job="j", model="heavy"}
        values: 0+100x30
      - series: clearspan_execute_duration_seconds_sum{job="j", model="heavy"}
        values: 0+500x30
      - series: clearspan_queue_duration_seconds_sum{job="j", model="batching"}
        values: 0+1x30
      - series: clearspan_queue_duration_seconds_count{job="j", model="batching"}
        values: 0+100x30
      - series: clearspan_execute_duration_seconds_sum{job="j", model="batching"}
        values: 0+0.1x30
    alert_rule_test:
      - {alertname: ClearspanQueueing, eval_time: 5m, exp_alerts: []}
      - alertname: ClearspanQueueing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: j, model: short_handed, severity: warning}
            exp_annotations:
              summary: "Calls to short_handed wait longer than they run."
              panel: /d/clearspan-steps?viewPanel=3
              runbook: dashboards/runbook.md#clearspanqueueing

  - name: a node's queue, although a gateway in the same job counts it as execution
    interval: 1m
    input_series:
      - series: clearspan_queue_duration_seconds_sum{job="j", instance="node", model="far"}
        values: 0+40x30
      - series: clearspan_queue_duration_seconds_count{job="j", instance="node", model="far"}
        values: 0+100x30
      - series: clearspan_execute_duration_seconds_sum{job="j", instance="node", model="far"}
        values: 0+10x30
      - series: clearspan_queue_duration_seconds_sum{job="j", instance="gateway", model="far"}
        values: 0x30
      - series: clearspan_queue_duration_seconds_count{job="j", instance="gateway", model="far"}
        values: 0+100x30
      - series: clearspan_execute_duration_seconds_sum{job="j", instance="gateway", model="far"}
        values: 0+50x30
      - series: clearspan_model_info{job="j", instance="gateway", model="far", kind="remote"}
        values: 1x30
    alert_rule_test:
      - {alertname: ClearspanQueueing, eval_time: 5m, exp_alerts: []}
      - alertname: ClearspanQueueing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: j, model: far, severity: warning}
            exp_annotations:
              summary: "Calls to far wait longer than they run."
              panel: /d/clearspan-steps?viewPanel=3
              runbook: dashboards/runbook.md#clearspanqueueing

  - name: no queue at a node, although a gateway in the same job holds back a sequence's calls
    interval: 1m
    input_series:
      - series: clearspan_queue_duration_seconds_sum{job="j", instance="node", model="far"}
        values: 0x30
      - series: clearspan_queue_duration_seconds_count{job="j", instance="node", model="far"}
        values: 0+100x30
      - series: clearspan_execute_duration_seconds_sum{job="j", instance="node", model="far"}
        values: 0+10x30
      - series: clearspan_queue_duration_seconds_sum{job="j", instance="gateway", model="far"}
        values: 0+40x30
      - series: clearspan_model_info{job="j", instance="gateway", model="far", kind="remote"}
        values: 1x30
    alert_rule_test:
      - {alertname: ClearspanQueueing, eval_time: 20m, exp_alerts: []}

  - name: a queue while no call ends, but not a short one, or a few calls behind many
    interval: 1m
    input_series:
      - series: clearspan_oldest_queued_seconds{job="j", model="blocked"}
        values: 0+60x30
      - series: nv_inference_pending_request_count{job="j", model="blocked"}
        values: 6x30
      - series: clearspan_open_calls{job="j", model="blocked"}
        values: 8x30
      - series: clearspan_oldest_queued_seconds{job="j", model="brisk"}
        values: 0.2x30
      - series: nv_inference_pending_request_count{job="j", model="brisk"}
        values: 6x30
      - series: clearspan_open_calls{job="j", model="brisk"}
        values: 8x30
      - series: clearspan_oldest_queued_seconds{job="j", model="nearly_enough"}
        values: 20x30
      - series: nv_inference_pending_request_count{job="j", model="nearly_enough"}
        values: 1x30
      - series: clearspan_open_calls{job="j", model="nearly_enough"}
        values: 8x30
    alert_rule_test:
      - {alertname: ClearspanQueueing, eval_time: 5m, exp_alerts: []}
      - alertname: ClearspanQueueing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: j, model: blocked, severity: warning}
            exp_annotations:
              summary: "Calls to blocked wait longer than they run."
              panel: /d/clearspan-steps?viewPanel=3
              runbook: dashboards/runbook.md#clearspanqueueing

  - name: lasting lag, but not one pause
    interval: 1m
    input_series:
      - series: clearspan_loop_lag_seconds_sum{job="j", instance="busy"}
        values: 0+20x30
      - series: clearspan_loop_lag_seconds_count{job="j", instance="busy"}
        values: 0+400x30
      - series: clearspan_loop_lag_seconds_sum{job="j", instance="paused"}
        values: 0x16 55x14
      - series: clearspan_loop_lag_seconds_count{job="j", instance="paused"}
        values: 0+400x30
    alert_rule_test:
      - {alertname: ClearspanGatewayBusy, eval_time: 5m, exp_alerts: []}
      - alertname: ClearspanGatewayBusy
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: j, instance: busy, severity: warning}
            exp_annotations:
              summary: "The gateway busy delays every request."
              panel: /d/clearspan-overview?viewPanel=8
              runbook: dashboards/runbook.md#clearspangatewaybusy

  - name: repeated crashes, but not one
    interval: 1m
    input_series:
      - series: clearspan_worker_restarts_total{job="j", model="crashing"}
        values: 0x15 1+1x14
      - series: clearspan_worker_restarts_total{job="j", model="unlucky"}
        values: 0x15 1x14
    alert_rule_test:
      - {alertname: ClearspanWorkerRestarting, eval_time: 16m, exp_alerts: []}
      - alertname: ClearspanWorkerRestarting
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: j, model: crashing, severity: warning}
            exp_annotations:
              summary: "The workers of crashing keep dying."
              panel: /d/clearspan-health?viewPanel=5
              runbook: dashboards/runbook.md#clearspanworkerrestarting

  - name: a first finding and a repeat, but not an old one or a client's fault
    interval: 1m
    input_series:
      - series: clearspan_findings_total{job="j", model="m", code="nan_output"}
        values: _x5 1x40 2x10
      - series: clearspan_findings_total{job="j", model="m", code="input_mismatch"}
        values: 0+1x60
    alert_rule_test:
      - {alertname: ClearspanSilentFault, eval_time: 35m, exp_alerts: []}
      - alertname: ClearspanSilentFault
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: j, model: m, code: nan_output, severity: warning}
            exp_annotations:
              summary: "m has the finding nan_output."
              panel: /d/clearspan-health?viewPanel=2
              runbook: dashboards/runbook.md#clearspansilentfault
      - alertname: ClearspanSilentFault
        eval_time: 50m
        exp_alerts:
          - exp_labels: {job: j, model: m, code: nan_output, severity: warning}
            exp_annotations:
              summary: "m has the finding nan_output."
              panel: /d/clearspan-health?viewPanel=2
              runbook: dashboards/runbook.md#clearspansilentfault

  - name: futures that outnumber the load, but not ones that follow it
    interval: 1m
    input_series:
      - series: clearspan_open_futures{job="j", instance="a", model="leaky"}
        values: 0+200x30
      - series: clearspan_open_calls{job="j", instance="a", model="leaky"}
        values: 2x30
      - series: clearspan_open_futures{job="j", instance="a", model="popular"}
        values: 3000x30
      - series: clearspan_open_calls{job="j", instance="a", model="popular"}
        values: 1000x30
    alert_rule_test:
      - {alertname: ClearspanFuturesPilingUp, eval_time: 10m, exp_alerts: []}
      - alertname: ClearspanFuturesPilingUp
        eval_time: 25m
        exp_alerts:
          - exp_labels: {job: j, instance: a, model: leaky, severity: warning}
            exp_annotations:
              summary: "leaky has far more tasks and threads than requests."
              panel: /d/clearspan-health?viewPanel=3
              runbook: dashboards/runbook.md#clearspanfuturespilingup

  - name: an endpoint that stays down, but not one that is replaced
    interval: 1m
    input_series:
      - series: clearspan_endpoints_known{job="j", model="short"}
        values: 3x30
      - series: clearspan_endpoints_up{job="j", model="short"}
        values: 2x30
      - series: clearspan_endpoints_known{job="j", model="rolling"}
        values: 3x30
      - series: clearspan_endpoints_up{job="j", model="rolling"}
        values: 3x12 2x17
    alert_rule_test:
      - {alertname: ClearspanEndpointsDown, eval_time: 10m, exp_alerts: []}
      - alertname: ClearspanEndpointsDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: j, model: short, severity: warning}
            exp_annotations:
              summary: "Some endpoints of the remote model short are not ready."
              panel: /d/clearspan-overview?viewPanel=10
              runbook: dashboards/runbook.md#clearspanendpointsdown

  - name: slow first tokens, but not a few of them, a burst, a quiet model or an idle one
    interval: 1m
    input_series:
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="j", model="slow", le="10.0"}', values: 0+40x30}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="j", model="slow", le="80.0"}', values: 0+60x30}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="j", model="slow", le="+Inf"}', values: 0+60x30}
      - {series: 'vllm:time_to_first_token_seconds_count{job="j", model="slow"}', values: 0+60x30}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="j", model="few", le="10.0"}', values: 0+57x30}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="j", model="few", le="80.0"}', values: 0+60x30}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="j", model="few", le="+Inf"}', values: 0+60x30}
      - {series: 'vllm:time_to_first_token_seconds_count{job="j", model="few"}', values: 0+60x30}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="j", model="burst", le="10.0"}', values: 0+60x12 720+60x17}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="j", model="burst", le="80.0"}', values: 0+60x30}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="j", model="burst", le="+Inf"}', values: 0+60x30}
      - {series: 'vllm:time_to_first_token_seconds_count{job="j", model="burst"}', values: 0+60x30}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="j", model="quiet", le="10.0"}', values: 0x30}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="j", model="quiet", le="80.0"}', values: 0+1x30}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="j", model="quiet", le="+Inf"}', values: 0+1x30}
      - {series: 'vllm:time_to_first_token_seconds_count{job="j", model="quiet"}', values: 0+1x30}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="j", model="idle", le="10.0"}', values: 0x30}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="j", model="idle", le="80.0"}', values: 50x30}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="j", model="idle", le="+Inf"}', values: 50x30}
      - {series: 'vllm:time_to_first_token_seconds_count{job="j", model="idle"}', values: 50x30}
    alert_rule_test:
      - {alertname: ClearspanFirstTokenSlow, eval_time: 5m, exp_alerts: []}
      - alertname: ClearspanFirstTokenSlow
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: j, model: slow, severity: warning}
            exp_annotations:
              summary: "Over 10% of the requests to slow wait over 10 s for their first token."
              panel: /d/clearspan-streams?viewPanel=6
              runbook: dashboards/runbook.md#clearspanfirsttokenslow

  - name: a queue behind a full KV cache, but not either alone, in different engines or in a burst
    interval: 1m
    input_series:
      - {series: 'vllm:kv_cache_usage_perc{job="j", model="tight", model_instance="a"}', values: 0.95x30}
      - {series: 'vllm:num_requests_waiting{job="j", model="tight", model_instance="a"}', values: 6x30}
      - {series: 'vllm:kv_cache_usage_perc{job="j", model="tight", model_instance="b"}', values: 0.2x30}
      - {series: 'vllm:num_requests_waiting{job="j", model="tight", model_instance="b"}', values: 0x30}
      - {series: 'vllm:kv_cache_usage_perc{job="j", model="well_used", model_instance="a"}', values: 0.97x30}
      - {series: 'vllm:num_requests_waiting{job="j", model="well_used", model_instance="a"}', values: 0x30}
      - {series: 'vllm:kv_cache_usage_perc{job="j", model="few_slots", model_instance="a"}', values: 0.3x30}
      - {series: 'vllm:num_requests_waiting{job="j", model="few_slots", model_instance="a"}', values: 6x30}
      - {series: 'vllm:kv_cache_usage_perc{job="j", model="split", model_instance="a"}', values: 0.97x30}
      - {series: 'vllm:num_requests_waiting{job="j", model="split", model_instance="a"}', values: 0x30}
      - {series: 'vllm:kv_cache_usage_perc{job="j", model="split", model_instance="b"}', values: 0.3x30}
      - {series: 'vllm:num_requests_waiting{job="j", model="split", model_instance="b"}', values: 6x30}
      - {series: 'vllm:kv_cache_usage_perc{job="j", model="burst", model_instance="a"}', values: 0.3x12 1x7 0.3x9}
      - {series: 'vllm:num_requests_waiting{job="j", model="burst", model_instance="a"}', values: 0x12 9x7 0x9}
    alert_rule_test:
      - {alertname: ClearspanKvCachePressure, eval_time: 5m, exp_alerts: []}
      - alertname: ClearspanKvCachePressure
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: j, model: tight, severity: warning}
            exp_annotations:
              summary: "Requests to tight wait while its KV cache is 95% full."
              panel: /d/clearspan-streams?viewPanel=9
              runbook: dashboards/runbook.md#clearspankvcachepressure

  - name: steady preemption, but not the odd one
    interval: 1m
    input_series:
      - series: vllm:num_preemptions_total{job="j", model="tight"}
        values: 0+30x30
      - series: vllm:num_preemptions_total{job="j", model="roomy"}
        values: 0+1x30
    alert_rule_test:
      - {alertname: ClearspanKvCacheFull, eval_time: 5m, exp_alerts: []}
      - alertname: ClearspanKvCacheFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: j, model: tight, severity: warning}
            exp_annotations:
              summary: "tight keeps preempting requests."
              panel: /d/clearspan-streams?viewPanel=9
              runbook: dashboards/runbook.md#clearspankvcachefull

  - name: losses, but not old traces making room
    interval: 1m
    input_series:
      - series: clearspan_traces_dropped_total{job="j", sink="otlp", reason="send_failed"}
        values: 0+10x30
      - series: clearspan_traces_dropped_total{job="j", sink="store", reason="store_full"}
        values: 0+999x30
    alert_rule_test:
      - {alertname: ClearspanTracesLost, eval_time: 10m, exp_alerts: []}
      - alertname: ClearspanTracesLost
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: j, sink: otlp, reason: send_failed, severity: warning}
            exp_annotations:
              summary: "Traces do not reach the otlp sink: send_failed."
              panel: /d/clearspan-overview?viewPanel=9
              runbook: dashboards/runbook.md#clearspantraceslost

  - name: a lasting rise in latency, but not a spike, a tiny rise, a quiet model or a daily peak
    interval: 1m
    input_series:
      - series: clearspan_request_duration_seconds_count{job="j", model="slower", outcome="ok"}
        values: 0+100x260
      - series: clearspan_request_duration_seconds_sum{job="j", model="slower", outcome="ok"}
        values: 0+10x180 1840+40x79
      - series: clearspan_request_duration_seconds_count{job="j", model="spike", outcome="ok"}
        values: 0+100x260
      - series: clearspan_request_duration_seconds_sum{job="j", model="spike", outcome="ok"}
        values: 0+10x180 1900+100x4 2310+10x74
      - series: clearspan_request_duration_seconds_count{job="j", model="tiny", outcome="ok"}
        values: 0+100x260
      - series: clearspan_request_duration_seconds_sum{job="j", model="tiny", outcome="ok"}
        values: 0+0.1x180 18.4+0.4x79
      - series: clearspan_request_duration_seconds_count{job="j", model="quiet", outcome="ok"}
        values: 0+2x260
      - series: clearspan_request_duration_seconds_sum{job="j", model="quiet", outcome="ok"}
        values: 0+1x180 190+10x79
      - series: clearspan_request_duration_seconds_count{job="j", model="peaks", outcome="ok"}
        values: 0+100x260
      - series: clearspan_request_duration_seconds_sum{job="j", model="peaks", outcome="ok"}
        values: 0+10x60 640+40x39 2210+10x79 3040+40x79
      - series: clearspan_request_duration_seconds_count{job="j", model="young", outcome="ok"}
        values: _x150 0+100x110
      - series: clearspan_request_duration_seconds_sum{job="j", model="young", outcome="ok"}
        values: _x150 0+10x30 340+40x79
    alert_rule_test:
      - {alertname: ClearspanLatencyHigh, eval_time: 190m, exp_alerts: []}
      - alertname: ClearspanLatencyHigh
        eval_time: 205m
        exp_alerts:
          - exp_labels: {job: j, model: slower, severity: warning}
            exp_annotations:
              summary: "Requests to slower take 4.0 times as long as usual."
              panel: /d/clearspan-overview?viewPanel=3
              runbook: dashboards/runbook.md#clearspanlatencyhigh

  - name: a slow tail, but not a small step over a bucket's bound
    interval: 1m
    input_series:
      - series: clearspan_request_duration_seconds_count{job="j", model="tail", outcome="ok"}
        values: 0+1000x260
      - series: clearspan_request_duration_seconds_sum{job="j", model="tail", outcome="ok"}
        values: 0+90x260
      - series: clearspan_request_duration_seconds_bucket{job="j", model="tail", outcome="ok", le="0.05"}
        values: 0x260
      - series: clearspan_request_duration_seconds_bucket{job="j", model="tail", outcome="ok", le="0.1"}
        values: 0+1000x180 180980+980x79
      - series: clearspan_request_duration_seconds_bucket{job="j", model="tail", outcome="ok", le="0.5"}
        values: 0+1000x180 180980+980x79
      - series: clearspan_request_duration_seconds_bucket{job="j", model="tail", outcome="ok", le="1.0"}
        values: 0+1000x260
      - series: clearspan_request_duration_seconds_bucket{job="j", model="tail", outcome="ok", le="+Inf"}
        values: 0+1000x260
      - series: clearspan_request_duration_seconds_count{job="j", model="edge", outcome="ok"}
        values: 0+1000x260
      - series: clearspan_request_duration_seconds_sum{job="j", model="edge", outcome="ok"}
        values: 0+99x180 17921+101x79
      - series: clearspan_request_duration_seconds_bucket{job="j", model="edge", outcome="ok", le="0.05"}
        values: 0x260
      - series: clearspan_request_duration_seconds_bucket{job="j", model="edge", outcome="ok", le="0.1"}
        values: 0+1000x180 180000x79
      - series: clearspan_request_duration_seconds_bucket{job="j", model="edge", outcome="ok", le="0.25"}
        values: 0+1000x260
      - series: clearspan_request_duration_seconds_bucket{job="j", model="edge", outcome="ok", le="+Inf"}
        values: 0+1000x260
    alert_rule_test:
      - alertname: ClearspanLatencyHigh
        eval_time: 205m
        exp_alerts:
          - exp_labels: {job: j, model: tail, severity: warning}
            exp_annotations:
              summary: "Requests to tail take 7.5 times as long as usual."
              panel: /d/clearspan-overview?viewPanel=3
              runbook: dashboards/runbook.md#clearspanlatencyhigh

  - name: a load that stays failed, but not one that the next poll mends
    interval: 1m
    input_series:
      - series: clearspan_model_load_failed{job="j", model="broken", instance="a"}
        values: 1x10
      - series: clearspan_model_load_failed{job="j", model="broken", instance="b"}
        values: 0x10
      - series: clearspan_model_load_failed{job="j", model="copying", instance="a"}
        values: 0x3 1 1 0x5
    alert_rule_test:
      - {alertname: ClearspanLoadFailed, eval_time: 2m, exp_alerts: []}
      - alertname: ClearspanLoadFailed
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: j, model: broken, severity: warning}
            exp_annotations:
              summary: "broken failed to load on 1 of its servers."
              panel: /d/clearspan-overview?viewPanel=14
              runbook: dashboards/runbook.md#clearspanloadfailed
