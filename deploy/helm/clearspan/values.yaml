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
  repository:
    # Any volume source, mounted read-only as the model repository.
    volume: {}
    subPath: ""
    # A repository in object storage, such as s3://bucket/path. With `volume` too, both are served.
    url: ""
    # A Secret whose keys become the store's credentials, such as AWS_ACCESS_KEY_ID.
    existingSecret: ""
  gpus: 0
  # The RuntimeClass, for clusters in which NVIDIA's runtime is not the default. It is often `nvidia`.
  runtimeClassName: ""
  # Kubernetes gives the pod's volumes to this group, so that they can be written. 0 leaves it out.
  fsGroup: 10001
  resources:
    requests: {cpu: "1", memory: 1Gi}
  args: []
  env: []
  # `start-first` keeps each old pod until a new one is ready, so it needs room for one more, with
  # its GPUs. `stop-first` needs none, but is one pod short meanwhile. `auto` is `stop-first` for GPU
  # pods of which there are always two or more, and otherwise `start-first`.
  rollout: auto
  # The port that the probes ask: `http` or `metrics`. `auto` is `http`, unless the flags above close
  # that to the kubelet, as --http-use-ssl-mutual does.
  probePort: auto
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
  # For the disruption budget, which limits evictions. It has no say in a rollout.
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
# those of its models that the gateways serve. If its gRPC port has TLS, `gatewayTls` names the files
# in the gateways' pods that they connect with: {rootCert: PATH, clientCert: PATH, clientKey: PATH}.
pools: {}

# The console, in a pod of its own that reads from the gateways. The Secret must have
# CLEARSPAN_DEBUG_TOKEN, and also CLEARSPAN_REDIS_URL if there is more than one gateway.
console:
  enabled: false
  # The names by which browsers reach it, such as an Ingress's. It always answers to localhost, to
  # addresses, and to its Service's names.
  allowHosts: []
  # The gateways' HTTP address. Empty means their Service, with https if they have --http-use-ssl.
  # It has no client certificate, so under --http-use-ssl-mutual this must name a proxy that has one.
  url: ""
  # It speaks plain HTTP, so put an Ingress with TLS in front before you expose it.
  service: {type: ClusterIP, annotations: {}}
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  # For a private CA, mount its certificate and name the file in SSL_CERT_FILE.
  env: []
  volumes: []
  volumeMounts: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

monitoring:
  # These two need the Prometheus Operator.
  serviceMonitor: false
  alerts: false
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboards: false
  interval: 15s
  # What your Prometheus selects them by, such as `release: kube-prometheus-stack`.
  labels: {}
