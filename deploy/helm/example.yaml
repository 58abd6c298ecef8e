# Gateways that run the ensembles and the light steps, and two pools of GPU pods.
secrets:
  existingSecret: clearspan

tracing:
  endpoint: http://collector.observability:4318

gateway:
  repository:
    volume: {persistentVolumeClaim: {claimName: models}}
    subPath: gateway
  autoscaling: {enabled: true}

pools:
  vision:
    models: [classifier, detector]
    repository:
      volume: {persistentVolumeClaim: {claimName: models}}
      subPath: vision
    autoscaling: {enabled: true, minReplicas: 2}
  chat:
    models: [assistant]
    image: {tag: 0.1.0-vllm}
    repository:
      volume: {persistentVolumeClaim: {claimName: models}}
      subPath: chat
    gpus: 2
    resources:
      requests: {cpu: "4", memory: 32Gi}
    drainSeconds: 120

monitoring:
  serviceMonitor: true
  alerts: true
  dashboards: true
