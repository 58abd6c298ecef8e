# clearspan and all that watches it, for one machine. Every port is bound to loopback.
#   MODELS=/path/to/model_repository docker compose -f deploy/compose/compose.yaml up --build
name: clearspan

services:
  clearspan:
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
    # A published port reaches only a console that listens on the container's own address.
    command:
      [serve, --model-repository, /models, --allow-client-shm=false, --ui, --ui-address=0.0.0.0]
    environment:
      CLEARSPAN_REDIS_URL: redis://redis:6379
      OTEL_EXPORTER_OTLP_ENDPOINT: http://collector:4318
      OTEL_TRACES_SAMPLER: parentbased_traceidratio
      OTEL_TRACES_SAMPLER_ARG: ${EXPORT_SHARE:-1}
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:8001:8001", "127.0.0.1:8003:8003"]
    volumes:
      - type: bind
        source: ${MODELS:?set MODELS to the absolute path of a model repository}
        target: /models
        read_only: true
        bind: {create_host_path: false}
      - clearspan:/var/lib/clearspan
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request as r; r.urlopen("http://127.0.0.1:8000/v2/health/ready")
      start_period: 5m
    stop_grace_period: 45s
    cap_drop: [ALL]
    depends_on: [redis, collector]

  redis:
    image: redis:7.4-alpine
    command: [redis-server, --save, ""]

  collector:
    image: otel/opentelemetry-collector:0.128.0
    command: [--config=/etc/collector.yaml]
    volumes: [./collector.yaml:/etc/collector.yaml:ro]
    depends_on: [tempo]

  tempo:
    image: grafana/tempo:2.8.1
    command: [-config.file=/etc/tempo.yaml]
    volumes:
      - ./tempo.yaml:/etc/tempo.yaml:ro
      - tempo:/var/tempo

  prometheus:
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --enable-feature=exemplar-storage
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../../dashboards/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.2.0
    environment:
      # No login. An exemplar's link opens Explore, which a Viewer may not use.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Editor
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/dashboards/overview.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/clearspan.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/clearspan.yaml:ro
      - ../../dashboards/grafana:/etc/dashboards:ro
    depends_on: [prometheus, tempo]

volumes:
  clearspan:
  prometheus:
  tempo:
