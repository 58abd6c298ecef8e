{{/* Short enough for "-pool-NAME" to follow within a DNS label. */}}
{{- define "clearspan.name" -}}
{{- $name := contains "clearspan" .Release.Name | ternary .Release.Name (printf "%s-clearspan" .Release.Name) -}}
{{- if gt (len $name) 37 -}}
{{- $name = printf "%s-%s" (trunc 30 $name | trimSuffix "-") (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- $name -}}
{{- end }}

{{- define "clearspan.selector" -}}
app.kubernetes.io/name: clearspan
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "clearspan.labels" -}}
{{ include "clearspan.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes a workload. */}}
{{- define "clearspan.podSecurity" -}}
runAsNonRoot: true
runAsUser: 10001
runAsGroup: 10001
seccompProfile: {type: RuntimeDefault}
{{- with .fsGroup }}
fsGroup: {{ int . }}
{{- /* Otherwise every start would walk through all of a volume's files. */}}
fsGroupChangePolicy: OnRootMismatch
{{- end }}
{{- end }}

{{- define "clearspan.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}

{{/*
Takes a workload, and says how it rolls out. With every GPU taken, a new pod cannot start until an old
one has gone. But the only pod must not go first unless the user asks for that.
*/}}
{{- define "clearspan.rollout" -}}
{{- $fewest := .autoscaling.enabled | ternary .autoscaling.minReplicas .replicas -}}
{{- $automatic := and (gt (int .gpus) 0) (gt (int $fewest) 1) | ternary "stop-first" "start-first" -}}
{{- has .rollout (list "start-first" "stop-first") | ternary .rollout $automatic -}}
{{- end }}

{{- define "clearspan.secretName" -}}
{{- if and .Values.secrets.existingSecret .Values.secrets.values -}}
{{- fail "set secrets.existingSecret or secrets.values, but not both" -}}
{{- end -}}
{{- if not (or .Values.secrets.existingSecret .Values.secrets.values.CLEARSPAN_API_KEY .Values.secrets.allowAnonymous) -}}
{{- fail "set secrets.existingSecret or secrets.values.CLEARSPAN_API_KEY, or secrets.allowAnonymous=true to serve with no key" -}}
{{- end -}}
{{- if and .Values.secrets.allowAnonymous .Values.secrets.values.CLEARSPAN_API_KEY -}}
{{- fail "set secrets.allowAnonymous or secrets.values.CLEARSPAN_API_KEY, but not both" -}}
{{- end -}}
{{- .Values.secrets.existingSecret | default (empty .Values.secrets.values | ternary "" (include "clearspan.name" .)) -}}
{{- end }}

{{/* The gateways and each pool, by component, with their defaults filled in. */}}
{{- define "clearspan.workloads" -}}
{{- $all := dict -}}
{{- $gateway := mergeOverwrite (deepCopy .Values.defaults) (deepCopy .Values.gateway) -}}
{{- $_ := set $gateway "tag" ($gateway.image.tag | default .Chart.AppVersion) -}}
{{- if not (or $gateway.repository.volume $gateway.repository.url .Values.pools) -}}
{{- fail "there is nothing to serve: set gateway.repository.volume or gateway.repository.url, or add pools" -}}
{{- end -}}
{{- $_ := set $all "gateway" $gateway -}}
{{- range $name, $given := .Values.pools -}}
{{- $pool := mergeOverwrite (deepCopy $.Values.defaults) (dict "gpus" 1) (deepCopy $given) -}}
{{- if not (or $pool.repository.volume $pool.repository.url) -}}
{{- fail (printf "pools.%s needs repository.volume or repository.url" $name) -}}
{{- end -}}
{{- $tag := printf "%s%s" $.Chart.AppVersion (empty $pool.gpus | ternary "" "-gpu") -}}
{{- $_ := set $pool "tag" ($pool.image.tag | default $tag) -}}
{{- $_ := set $all (printf "pool-%s" $name) $pool -}}
{{- end -}}
{{- range $all -}}
{{- $_ := set . "switches" (include "clearspan.switches" (list . $.Values.secrets.values) | fromJson) -}}
{{- end -}}
{{- toJson $all -}}
{{- end }}

{{/* The config.pbtxt of each pool's models, as the gateways see them. */}}
{{- define "clearspan.remoteConfigs" -}}
{{- $configs := dict -}}
{{- range $component, $pool := omit (include "clearspan.workloads" . | fromJson) "gateway" -}}
{{- $parameters := dict "endpoint" (printf "%s-%s.%s.svc:8001" (include "clearspan.name" $) $component $.Release.Namespace) "connect_secs" (int $pool.startupSeconds | toString) -}}
{{- if not $.Values.secrets.allowAnonymous -}}
{{- $_ := set $parameters "api_key_env" "CLEARSPAN_API_KEY" -}}
{{- end -}}
{{- $tls := $pool.gatewayTls | default dict -}}
{{- if and $pool.models (get $pool.switches "grpc-use-ssl-mutual") (not $tls.clientCert) -}}
{{- fail (printf "pools.%s has --grpc-use-ssl-mutual, so the gateways need a certificate: set its gatewayTls.clientCert and gatewayTls.clientKey" (trimPrefix "pool-" $component)) -}}
{{- end -}}
{{- if or (get $pool.switches "grpc-use-ssl") (get $pool.switches "grpc-use-ssl-mutual") -}}
{{- $_ := set $parameters "tls" "true" -}}
{{- end -}}
{{- range $key, $path := $tls -}}
{{- $_ := set $parameters (printf "tls_%s" (snakecase $key)) $path -}}
{{- end -}}
{{- $text := "backend: \"remote\"\n" -}}
{{- range $key, $value := $parameters -}}
{{- $text = printf "%sparameters { key: %q value { string_value: %q } }\n" $text $key $value -}}
{{- end -}}
{{- range $pool.models -}}
{{- if hasKey $configs . -}}
{{- fail (printf "the model %s is listed twice in pools" .) -}}
{{- end -}}
{{- $_ := set $configs . $text -}}
{{- end -}}
{{- end -}}
{{- toYaml $configs -}}
{{- end }}
