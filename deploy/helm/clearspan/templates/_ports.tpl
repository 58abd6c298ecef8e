{{/*
Takes a workload and secrets.values, and gives the flags that decide who can reach its ports, each as
true or false. They are read as `serve` reads them: --flag, --flag=VALUE or --flag VALUE, with the
last one winning, and the command line over the environment.
*/}}
{{- define "clearspan.switches" -}}
{{- $workload := first . -}}
{{- $variables := deepCopy (last .) -}}
{{- range $workload.env -}}
{{- $_ := set $variables .name (.value | default "") -}}
{{- end -}}
{{- $texts := dict "allow-http" "true" "allow-metrics" "true" "grpc-use-ssl" "" "grpc-use-ssl-mutual" "" -}}
{{- $_ := set $texts "http-use-ssl" (get $variables "CLEARSPAN_HTTP_USE_SSL") -}}
{{- $_ := set $texts "http-use-ssl-mutual" (get $variables "CLEARSPAN_HTTP_USE_SSL_MUTUAL") -}}
{{- $line := join " " $workload.args -}}
{{- $switches := dict "restricts-health" (regexMatch "--http-restricted-api[= ][^:]*health" $line) -}}
{{- range $flag, $text := $texts -}}
{{- range regexFindAll (printf `--%s([= ]\w+|\s|$)` $flag) $line -1 -}}
{{- $text = regexFind `[= ]\w+` . | trimAll "= " | default "true" -}}
{{- end -}}
{{- $_ := set $switches $flag (has (toString $text | lower) (list "true" "1" "on" "yes")) -}}
{{- end -}}
{{- toJson $switches -}}
{{- end }}

{{/* Takes a workload, and says whether its HTTP port speaks http or https. */}}
{{- define "clearspan.httpScheme" -}}
{{- or (get .switches "http-use-ssl") (get .switches "http-use-ssl-mutual") | ternary "https" "http" -}}
{{- end }}

{{/*
Takes a component's name and its workload, and gives the `httpGet` of its `ready` and `live` probes.
The kubelet has no client certificate, so it cannot always ask the HTTP port.
*/}}
{{- define "clearspan.probes" -}}
{{- $workload := last . -}}
{{- $switches := $workload.switches -}}
{{- $isClosed := or (get $switches "http-use-ssl-mutual") (get $switches "restricts-health") (not (get $switches "allow-http")) -}}
{{- if or (eq $workload.probePort "metrics") (and (ne $workload.probePort "http") $isClosed) -}}
{{- /* Unless it is given an address of its own, the metrics port takes that of HTTP. */ -}}
{{- $line := join " " $workload.args -}}
{{- $flag := contains "--metrics-address" $line | ternary "metrics" "http" -}}
{{- $isLoopback := regexMatch (printf `--%s-address[= ](127\.|localhost|::1)` $flag) $line -}}
{{- if or $isLoopback (not (get $switches "allow-metrics")) -}}
{{- fail (printf "the probes of %s need the metrics port, so it must be on, and not only on loopback; they cannot ask an HTTP port that is off, restricted or under mutual TLS" (first .)) -}}
{{- end -}}
ready: {path: /readyz, port: metrics, scheme: HTTP}
live: {path: /livez, port: metrics, scheme: HTTP}
{{- else -}}
{{- $scheme := include "clearspan.httpScheme" $workload | upper -}}
ready: {path: /v2/health/ready, port: http, scheme: {{ $scheme }}}
live: {path: /v2/health/live, port: http, scheme: {{ $scheme }}}
{{- end -}}
{{- end }}
