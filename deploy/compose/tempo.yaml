server: {http_listen_port: 3200}
usage_report: {reporting_enabled: false}

distributor:
  receivers:
    otlp:
      protocols:
        grpc: {endpoint: "0.0.0.0:4317"}

compactor:
  compaction: {block_retention: 48h}

storage:
  trace:
    backend: local
    local: {path: /var/tempo/blocks}
    wal: {path: /var/tempo/wal}
