{{- with .Values.secrets.values }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "clearspan.name" $ }}
  labels: {{- include "clearspan.labels" $ | nindent 4 }}
data:
  {{- range $key, $value := . }}
  {{ $key | quote }}: {{ b64enc $value | quote }}
  {{- end }}
{{- end }}
{{- if .Values.pools }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "clearspan.name" . }}-remote-models
  labels: {{- include "clearspan.labels" . | nindent 4 }}
data: {{- include "clearspan.remoteConfigs" . | nindent 2 }}
{{- end }}
