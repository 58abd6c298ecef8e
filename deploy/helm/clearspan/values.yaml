image:
  # No image is published: build deploy/Dockerfile and deploy/Dockerfile.gpu, and push them.
  repository: clearspan
  pullPolicy: IfNotPresent
  pullSecrets: []

secrets:
  # A Secret whose keys become environment variables. It must have CLEARSPAN_API_KEY, and may have
  # CLEARSPAN_REDIS_URL, CLEARSPAN_DEBUG_TOKEN, OTEL_EXPORTER_OTLP_HEADERS, HF_TOKEN and others.
  existingSecret: ""
  # Or the same keys, for the chart to make a Secret of.
  values: {}
  # Serve with no API key.
  allowAnonymous: false

tracing:
  # An OTLP endpoint. Empty exports nothing.
  endpoint: ""
  protocol: http/protobuf
  # Of healthy requests. Failed, flagged and slow ones are always exported.
  share: 0.01

service:
  type: ClusterIP
  annotations: {}
  # ClientIP keeps a sequence's requests on one gateway.
  sessionAffinity: None

# What the gateways and every pool have, unless they set the same key themselves.
defaults:
  image: {repository: "", tag: ""}
  replicas: 2
  # Any volume source, mounted read-only as the model repository.
  repository: {volume: {}, subPath: ""}
  gpus: 0
  resources:
    requests: {cpu: "1", memory: 1Gi}
  args: []
  env: []
  # How long the models may take to load.
  startupSeconds: 900
  # A pod that is told to stop serves this long, until clients have heard that it is leaving.
  leaveSeconds: 15
  # Then its open requests get this long.
  drainSeconds: 30
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 8
    # Needs prometheus-adapter.yaml. For either target, 0 leaves it out.
    queueMillis: 50
    cpuPercent: 0
  maxUnavailable: 1
  podAnnotations: {}
  serviceAccountName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
  volumes: []
  volumeMounts: []

gateway:
  autoscaling: {minReplicas: 2, cpuPercent: 70}

# By name. A pool has the keys of `defaults`, with 1 GPU and the tag VERSION-gpu, and `models`:
# those of its models that the gateways serve.
pools: {}

monitoring:
  # These two need the Prometheus Operator.
  serviceMonitor: false
  alerts: false
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboards: false
  interval: 15s
  # What your Prometheus selects them by, such as `release: kube-prometheus-stack`.
  labels: {}
