{{- $name := include "clearspan.name" . }}
{{- $secret := include "clearspan.secretName" . }}
{{- $remotes := include "clearspan.remoteConfigs" . | fromYaml }}
{{- range $component, $w := include "clearspan.workloads" . | fromJson }}
{{- $hasRemotes := and (eq $component "gateway") $remotes }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-{{ $component }}
  labels: {{- include "clearspan.labels" $ | nindent 4 }}
spec:
  {{- if not $w.autoscaling.enabled }}
  replicas: {{ int $w.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add $w.startupSeconds 600 }}
  strategy:
    rollingUpdate:
      maxUnavailable: {{ include "clearspan.rollout" $w | eq "stop-first" | ternary 1 0 }}
      maxSurge: 1
  selector:
    matchLabels:
      {{- include "clearspan.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $component }}
  template:
    metadata:
      labels:
        {{- include "clearspan.labels" $ | nindent 8 }}
        app.kubernetes.io/component: {{ $component }}
      annotations:
        checksum/config: {{ list $.Values.secrets.values $hasRemotes | toJson | sha256sum | quote }}
        {{- with $w.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      automountServiceAccountToken: false
      # A Service named clearspan-* would set variables that read as our own settings.
      enableServiceLinks: false
      # The rest is for the models' `finalize`, and for the last traces.
      terminationGracePeriodSeconds: {{ add $w.leaveSeconds $w.drainSeconds 45 }}
      {{- with $.Values.image.pullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- range $key := list "serviceAccountName" "runtimeClassName" "nodeSelector" "affinity" }}
      {{- with get $w $key }}
      {{ $key }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      {{- if or $w.gpus $w.tolerations }}
      tolerations:
        {{- if $w.gpus }}
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
        {{- end }}
        {{- with $w.tolerations }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "clearspan.selector" $ | nindent 14 }}
              app.kubernetes.io/component: {{ $component }}
      securityContext: {{- include "clearspan.podSecurity" $w | nindent 8 }}
      containers:
        - name: clearspan
          image: "{{ $w.image.repository | default $.Values.image.repository }}:{{ $w.tag }}"
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          args:
            - serve
            {{- if $w.repository.volume }}
            - --model-repository=/models
            {{- end }}
            {{- with $w.repository.url }}
            - {{ printf "--model-repository=%s" . | quote }}
            {{- end }}
            {{- if $hasRemotes }}
            - --model-repository=/remote-models
            {{- end }}
            # One model that is down must not take the pod's other models out of service.
            - --strict-readiness=false
            - --exit-timeout-secs={{ int $w.drainSeconds }}
            - --allow-client-shm=false
            {{- with $w.args }}{{ toYaml . | nindent 12 }}{{ end }}
          {{- with list $secret $w.repository.existingSecret | compact | uniq }}
          envFrom:
            {{- range . }}
            - secretRef: {name: {{ quote . }}}
            {{- end }}
          {{- end }}
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            {{- if not $.Values.secrets.allowAnonymous }}
            # Named, so that a Secret without it stops the pod and does not leave it open.
            - name: CLEARSPAN_API_KEY
              valueFrom: {secretKeyRef: {name: {{ $secret | quote }}, key: CLEARSPAN_API_KEY}}
            {{- end }}
            {{- with $.Values.tracing }}
            {{- if .endpoint }}
            - {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: {{ .endpoint | quote }}}
            - {name: OTEL_EXPORTER_OTLP_PROTOCOL, value: {{ .protocol | quote }}}
            - {name: OTEL_TRACES_SAMPLER, value: parentbased_traceidratio}
            - {name: OTEL_TRACES_SAMPLER_ARG, value: {{ .share | quote }}}
            - {name: OTEL_SERVICE_NAME, value: {{ $name }}-{{ $component }}}
            - name: OTEL_RESOURCE_ATTRIBUTES
              value: k8s.namespace.name={{ $.Release.Namespace }},k8s.pod.name=$(POD_NAME)
            {{- end }}
            {{- end }}
            {{- with $w.env }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          {{- $probes := include "clearspan.probes" (list $component $w) | fromYaml }}
          startupProbe:
            httpGet: {{ toJson $probes.ready }}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ div $w.startupSeconds 5 }}
          readinessProbe:
            httpGet: {{ toJson $probes.ready }}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {{ toJson $probes.live }}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              exec: {command: [sleep, {{ int $w.leaveSeconds | quote }}]}
          {{- $gpus := empty $w.gpus | ternary dict (dict "limits" (dict "nvidia.com/gpu" (int $w.gpus))) }}
          resources: {{- mergeOverwrite $gpus $w.resources | toYaml | nindent 12 }}
          securityContext: {{- include "clearspan.containerSecurity" $ | nindent 12 }}
          volumeMounts:
            - {name: home, mountPath: /var/lib/clearspan}
            - {name: tmp, mountPath: /tmp}
            {{- if $w.repository.volume }}
            - {name: models, mountPath: /models, readOnly: true, subPath: {{ $w.repository.subPath | quote }}}
            {{- end }}
            {{- if $hasRemotes }}
            - {name: remote-models, mountPath: /remote-models, readOnly: true}
            {{- end }}
            {{- if $w.gpus }}
            # NCCL and vLLM need more than a container's 64 MB.
            - {name: shm, mountPath: /dev/shm}
            {{- end }}
            {{- with $w.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        {{- with $w.repository.volume }}
        - name: models
          {{- toYaml . | nindent 10 }}
        {{- end }}
        {{- if $hasRemotes }}
        - name: remote-models
          configMap:
            name: {{ $name }}-remote-models
            items:
              {{- range $model, $_ := $remotes }}
              - {key: {{ $model | quote }}, path: "{{ $model }}/config.pbtxt"}
              {{- end }}
        {{- end }}
        {{- if $w.gpus }}
        - {name: shm, emptyDir: {medium: Memory}}
        {{- end }}
        {{- with $w.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
{{- end }}
