{{- /*
Renders nothing. Stops a worker that would exit at start-up, or could not serve, as far as its values show it.
tests/deploy/test_chart_refusals.py gives the cases to SGLang and the guard themselves.
*/}}
{{- $frontEnd := .Values.sglang.frontEnd }}
{{- $backend := .Values.sglang.transferBackend }}
{{- range $role := include "sglang-guard.roles" . | splitList " " }}
{{- $worker := include "sglang-guard.roleValues" (list $ $role) | fromJson }}
{{- $args := $worker.args | default dict }}
{{- $nodes := int $worker.nodes }}
{{- $reasons := list }}
{{- $on := dict }}
{{- range $name, $value := $worker.env }}
{{- $_ := set $on $name (has (toString $value | lower) (list "1" "true" "yes" "y" "on")) }}
{{- end }}

{{- /* Ranks */}}
{{- $sizes := include "sglang-guard.sizes" $args | fromJson }}
{{- if not $sizes.unknown }}
{{- $tp := int ($sizes.tp | default 1) }}
{{- $replicas := int ($sizes.dp | default 1) }}
{{- $groups := int ($sizes.attnDp | default 1) }}
{{- if and (get $args "enable-dp-attention") (eq $groups 1) }}{{ $groups = $replicas }}{{ $replicas = 1 }}{{ end }}
{{- $ranks := mul $tp ($sizes.pp | default 1) }}
{{- if and (or $sizes.tp $sizes.pp) (mod $ranks $nodes) }}
{{- $reasons = printf "tp-size times pp-size is %d, which %d nodes cannot share evenly." $ranks $nodes | append $reasons }}
{{- end }}
{{- if mod $tp $groups }}
{{- $reasons = printf "tp-size is %d, which %d groups of DP attention cannot share evenly." $tp $groups | append $reasons }}
{{- end }}
{{- if and (gt $replicas 1) (gt (max $nodes $groups) 1) }}
{{- $reasons = append $reasons "dp-size makes whole replicas, which go with neither several nodes nor attn-dp-size. Use `replicas`." }}
{{- end }}
{{- if and (eq $frontEnd "rust") (gt (max $replicas $groups) 1) }}
{{- $reasons = append $reasons "The Rust front end gives each data-parallel rank a port of its own, and the router would discover only the first." }}
{{- end }}
{{- end }}

{{- /* Caches and transfers */}}
{{- $decodeCache := and (eq $role "decode") (get $args "disaggregation-decode-enable-radix-cache") }}
{{- if and (get $args "enable-hierarchical-cache") (not $decodeCache) (not (get $args "config")) }}
{{- if eq $role "decode" }}
{{- $reasons = append $reasons "enable-hierarchical-cache needs disaggregation-decode-enable-radix-cache. For prefill alone, put it in prefill.args." }}
{{- else if get $args "disable-radix-cache" }}
{{- $reasons = append $reasons "enable-hierarchical-cache does not go with disable-radix-cache." }}
{{- end }}
{{- end }}
{{- if and $decodeCache (get $args "enable-hisparse") }}
{{- $reasons = append $reasons "enable-hisparse does not go with disaggregation-decode-enable-radix-cache." }}
{{- end }}
{{- if and (ne $role "decode") (eq (get $args "disaggregation-decode-retraction-backup" | toString) "host_pool") }}
{{- $reasons = append $reasons "disaggregation-decode-retraction-backup=host_pool belongs in decode.args." }}
{{- end }}
{{- if and (ne $role "ordinary") $on.SGLANG_DISAGG_STAGING_BUFFER (not (has $backend (list "mooncake" "mooncake_tcp" "nixl"))) }}
{{- $reasons = append $reasons "SGLANG_DISAGG_STAGING_BUFFER needs Mooncake or NIXL as sglang.transferBackend." }}
{{- end }}
{{- if and (eq $backend "fake") (or (eq $role "prefill") (and (eq $role "decode") (not $worker.guard.allowFakeTransfer))) }}
{{- $reasons = append $reasons "The fake transfer back end is for decode alone, with guard.allowFakeTransfer." }}
{{- end }}

{{- /* What the guard refuses */}}
{{- range list "use-ray" "enable-pd-role-switch" }}
{{- if get $args . }}{{ $reasons = printf "The guard cannot protect a worker with %s." . | append $reasons }}{{ end }}
{{- end }}
{{- if and (eq $frontEnd "http") (get $args "enable-http2") (gt (get $args "tokenizer-worker-num" | int) 1) }}
{{- $reasons = append $reasons "The guard cannot protect several tokenizer workers with enable-http2." }}
{{- end }}
{{- range list "enable-flexkv" "radix-cache-backend" }}
{{- if and (get $args .) (ne $.Values.guard.tenantSource "none") (ne $frontEnd "grpc") }}
{{- $reasons = printf "The guard cannot keep tenants apart with %s. If all callers may share one cache, set guard.tenantSource=none." . | append $reasons }}
{{- end }}
{{- end }}

{{- /* Front ends */}}
{{- if or (get $args "ssl-certfile") (get $args "ssl-keyfile") }}
{{- $reasons = append $reasons "The probes and the router's discovery speak plain HTTP to a worker, so it takes no ssl-certfile. End TLS at the router, or use a service mesh." }}
{{- end }}
{{- if or (and $on.SGLANG_RUST_SERVER (ne $frontEnd "rust")) (get $args "smg-grpc-mode") (get $args "grpc-mode") }}
{{- $reasons = append $reasons "Ports and probes depend on the front end. Choose it with `sglang.frontEnd`, not in args or env." }}
{{- end }}
{{- if and (eq $frontEnd "grpc") (gt $nodes 1) }}
{{- $reasons = append $reasons "The gRPC server takes every node for a leader, so the chart runs it on one node only." }}
{{- end }}
{{- if eq $frontEnd "rust" }}
{{- /* Releases before 1.0.1 ignore these instead. */}}
{{- range list "enable-lora" "lora-paths" "enable-trace" "enable-custom-logit-processor" "completion-template" }}
{{- if get $args . }}{{ $reasons = printf "The Rust front end does not support %s." . | append $reasons }}{{ end }}
{{- end }}
{{- if eq (get $args "disaggregation-decode-allocation-policy" | toString) "prefill_complete" }}
{{- $reasons = append $reasons "The Rust front end does not support disaggregation-decode-allocation-policy=prefill_complete." }}
{{- end }}
{{- end }}

{{- if and $reasons (int $worker.replicas) }}
{{- printf "The %s workers would not work. %s" $role (join " " $reasons) | fail }}
{{- end }}
{{- end }}
