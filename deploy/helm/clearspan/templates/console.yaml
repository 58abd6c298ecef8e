{{- if (.Values.console).enabled }}
{{- $name := include "clearspan.name" . }}
{{- $console := .Values.console }}
{{- $secrets := .Values.secrets }}
{{- $gateway := (include "clearspan.workloads" . | fromJson).gateway }}
{{- if not (or $secrets.existingSecret $secrets.values.CLEARSPAN_DEBUG_TOKEN) }}
{{- fail "the console needs the gateways' debug token: set secrets.values.CLEARSPAN_DEBUG_TOKEN, or put it in secrets.existingSecret" }}
{{- end }}
{{- $gateways := $gateway.autoscaling.enabled | ternary $gateway.autoscaling.maxReplicas $gateway.replicas }}
{{- if and (gt (int $gateways) 1) (not (or $secrets.existingSecret $secrets.values.CLEARSPAN_REDIS_URL $console.url)) }}
{{- fail "the console would show a different gateway on each page: set secrets.values.CLEARSPAN_REDIS_URL, or gateway.replicas=1" }}
{{- end }}
{{- if and (get $gateway.switches "http-use-ssl-mutual") (not $console.url) }}
{{- fail "the console has no client certificate for the gateways' --http-use-ssl-mutual: set console.url to a proxy that has one, or console.enabled=false" }}
{{- end }}
{{- $url := $console.url | default (printf "%s://%s.%s.svc:8000" (include "clearspan.httpScheme" $gateway) $name .Release.Namespace) }}
{{- $service := printf "%s-console" $name }}
{{- $qualified := printf "%s.%s" $service .Release.Namespace }}
{{- $hosts := concat (list $service $qualified (printf "%s.svc" $qualified) (printf "%s.svc.cluster.local" $qualified)) $console.allowHosts }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $service }}
  labels: {{- include "clearspan.labels" . | nindent 4 }}
spec:
  replicas: 1
  selector:
    matchLabels:
      {{- include "clearspan.selector" . | nindent 6 }}
      app.kubernetes.io/component: console
  template:
    metadata:
      labels:
        {{- include "clearspan.labels" . | nindent 8 }}
        app.kubernetes.io/component: console
      annotations:
        checksum/config: {{ $secrets.values | toJson | sha256sum | quote }}
        {{- with $console.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- range $key := list "nodeSelector" "tolerations" "affinity" "volumes" }}
      {{- with get $console $key }}
      {{ $key }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      securityContext: {{- include "clearspan.podSecurity" $gateway | nindent 8 }}
      containers:
        - name: console
          image: "{{ $gateway.image.repository | default .Values.image.repository }}:{{ $gateway.tag }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - ui
            - --address=0.0.0.0
            - {{ printf "--url=%s" $url | quote }}
            {{- range $hosts }}
            - --allow-host={{ . }}
            {{- end }}
          env:
            # It gets only this key of the Secret, so it can read traces but not run inference.
            - name: CLEARSPAN_DEBUG_TOKEN
              valueFrom: {secretKeyRef: {name: {{ include "clearspan.secretName" . | quote }}, key: CLEARSPAN_DEBUG_TOKEN}}
            {{- with $console.env }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: http, containerPort: 8003}
          # /health does not ask the gateways, so the console stays up to say that they are down.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{- toYaml $console.resources | nindent 12 }}
          securityContext: {{- include "clearspan.containerSecurity" . | nindent 12 }}
          {{- with $console.volumeMounts }}
          volumeMounts: {{- toYaml . | nindent 12 }}
          {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $service }}
  labels: {{- include "clearspan.labels" . | nindent 4 }}
  annotations: {{- toYaml $console.service.annotations | nindent 4 }}
spec:
  type: {{ $console.service.type }}
  selector:
    {{- include "clearspan.selector" . | nindent 4 }}
    app.kubernetes.io/component: console
  ports:
    - {name: http, port: 8003, targetPort: http}
{{- end }}
