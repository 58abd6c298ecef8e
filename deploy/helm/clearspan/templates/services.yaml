{{- $name := include "clearspan.name" . }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "clearspan.labels" . | nindent 4 }}
  annotations: {{- toYaml .Values.service.annotations | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  sessionAffinity: {{ .Values.service.sessionAffinity }}
  selector:
    {{- include "clearspan.selector" . | nindent 4 }}
    app.kubernetes.io/component: gateway
  # Metrics need no key, so their port is only on the headless Services.
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc}
{{- range $component, $_ := include "clearspan.workloads" . | fromJson }}
---
# Headless: its name resolves to each ready pod, so that a caller can balance by request.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-{{ $component }}
  labels: {{- include "clearspan.labels" $ | nindent 4 }}
spec:
  clusterIP: None
  selector:
    {{- include "clearspan.selector" $ | nindent 4 }}
    app.kubernetes.io/component: {{ $component }}
  ports:
    - {name: grpc, port: 8001, targetPort: grpc}
    - {name: metrics, port: 8002, targetPort: metrics}
{{- end }}
