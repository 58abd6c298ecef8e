apiVersion: 1
datasources:
  - name: Prometheus
    uid: prometheus
    type: prometheus
    access: proxy
    url: http://prometheus:9090
    isDefault: true
    jsonData:
      timeInterval: 5s
      # This is what makes an exemplar a link.
      exemplarTraceIdDestinations:
        - {name: trace_id, datasourceUid: tempo, urlDisplayLabel: Open the trace}
  - name: Tempo
    uid: tempo
    type: tempo
    access: proxy
    url: http://tempo:3200
    jsonData:
      nodeGraph: {enabled: true}
