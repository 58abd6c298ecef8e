{{- $name := include "clearspan.name" . }}
{{- range $component, $w := include "clearspan.workloads" . | fromJson }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}-{{ $component }}
  labels: {{- include "clearspan.labels" $ | nindent 4 }}
spec:
  maxUnavailable: {{ $w.maxUnavailable }}
  selector:
    matchLabels:
      {{- include "clearspan.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $component }}
{{- with $w.autoscaling }}
{{- if .enabled }}
{{- if not (or .queueMillis .cpuPercent) }}
{{- fail (printf "the autoscaling of %s needs queueMillis or cpuPercent" $component) }}
{{- end }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $name }}-{{ $component }}
  labels: {{- include "clearspan.labels" $ | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}-{{ $component }}}
  minReplicas: {{ int .minReplicas }}
  maxReplicas: {{ int .maxReplicas }}
  metrics:
    {{- if .queueMillis }}
    - type: Pods
      pods:
        metric: {name: clearspan_queue_seconds}
        target: {type: AverageValue, averageValue: {{ int .queueMillis }}m}
    {{- end }}
    {{- if .cpuPercent }}
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ int .cpuPercent }}}
    {{- end }}
  # Queue time is near zero until a pod is full, and then soars, so move in small steps.
  behavior:
    scaleUp:
      policies: [{type: Percent, value: 50, periodSeconds: 60}]
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 300}]
{{- end }}
{{- end }}
{{- end }}
