# Prometheus alerts for sglang_guard. Each has an entry in docs/runbook.md and cases in tests/deploy/alert_cases.yaml.
#
# A worker is one (namespace, job, instance, worker_addr); any of these labels may be absent. A router's
# /engine_metrics adds worker_addr, and sglang-router there spells SGLang's metrics sglang_NAME, not sglang:NAME.
# In each runbook_url, replace docs/runbook.md with the address at which you publish it. The chart can do that.
# Where the guard has a status port, give both targets of a worker one `instance`: see docs/deploy.md.
groups:
  - name: sglang-guard
    rules:
      # The second half catches a refusal before a new worker's first scrape, which increase() cannot see.
      - alert: SGLangGuardHandoffRefused
        expr: |
          increase(sglang_guard_rejections_total{reason=~".+_mismatch|.+_receipt|other_format|kv_digest|write_check|guard_error", reason!="write_check"}[10m]) > 0
          or (
            sglang_guard_rejections_total{reason=~".+_mismatch|.+_receipt|other_format|kv_digest|write_check|guard_error", reason!="write_check"} > 0
            unless last_over_time(sglang_guard_rejections_total[1h] offset 10m)
          )
        labels:
          severity: warning
        annotations:
          summary: "{{ or $labels.worker_addr $labels.pod $labels.instance }} refused a KV hand-off: {{ $labels.reason }}."
          runbook: docs/runbook.md#sglangguardhandoffrefused
          runbook_url: docs/runbook.md#sglangguardhandoffrefused

      # The same finding by a check that only observes, so the request was not stopped.
      - alert: SGLangGuardHandoffRefused
        expr: |
          increase(sglang_guard_would_reject_total{reason=~".+_mismatch|.+_receipt|other_format|kv_digest|write_check|guard_error"}[10m]) > 0
          or (
            sglang_guard_would_reject_total{reason=~".+_mismatch|.+_receipt|other_format|kv_digest|write_check|guard_error"} > 0
            unless last_over_time(sglang_guard_would_reject_total[1h] offset 10m)
          )
        labels:
          severity: critical
        annotations:
          summary: "{{ or $labels.worker_addr $labels.pod $labels.instance }} only observes, and let a bad KV hand-off through: {{ $labels.reason }}."
          runbook: docs/runbook.md#sglangguardhandoffrefused
          runbook_url: docs/runbook.md#sglangguardhandoffrefused

      # The write check also covers copies that are no hand-off, so it has an alert of its own.
      - alert: SGLangGuardUnwrittenKV
        expr: |
          increase(sglang_guard_write_checks_total{result="unwritten"}[10m]) > 0
          or (
            sglang_guard_write_checks_total{result="unwritten"} > 0
            unless last_over_time(sglang_guard_write_checks_total[1h] offset 10m)
          )
        labels:
          severity: warning
        annotations:
          summary: "On {{ or $labels.worker_addr $labels.pod $labels.instance }}, a copy left KV memory unwritten: {{ $labels.copy }}."
          runbook: docs/runbook.md#sglangguardunwrittenkv
          runbook_url: docs/runbook.md#sglangguardunwrittenkv

      - alert: SGLangGuardForeignKV
        expr: |
          increase(sglang_guard_recomputed_total{reason="ownership"}[10m]) > 0
          or increase(sglang_guard_rejections_total{reason="ownership"}[10m]) > 0
          or (
            sglang_guard_recomputed_total{reason="ownership"} > 0
            unless last_over_time(sglang_guard_recomputed_total[1h] offset 10m)
          )
          or (
            sglang_guard_rejections_total{reason="ownership"} > 0
            unless last_over_time(sglang_guard_rejections_total[1h] offset 10m)
          )
        labels:
          severity: warning
        annotations:
          summary: "On {{ or $labels.worker_addr $labels.pod $labels.instance }}, a request read KV that was not its own. Nothing of that left the worker."
          runbook: docs/runbook.md#sglangguardforeignkv
          runbook_url: docs/runbook.md#sglangguardforeignkv

      - alert: SGLangGuardForeignKV
        expr: |
          increase(sglang_guard_would_reject_total{reason="ownership"}[10m]) > 0
          or (
            sglang_guard_would_reject_total{reason="ownership"} > 0
            unless last_over_time(sglang_guard_would_reject_total[1h] offset 10m)
          )
        labels:
          severity: critical
        annotations:
          summary: "{{ or $labels.worker_addr $labels.pod $labels.instance }} only observes, and answered from KV that was not the request's own."
          runbook: docs/runbook.md#sglangguardforeignkv
          runbook_url: docs/runbook.md#sglangguardforeignkv

      - alert: SGLangGuardRepairsExhausted
        expr: sglang_guard_ownership_unhealthy == 1
        labels:
          severity: warning
        annotations:
          summary: "{{ or $labels.worker_addr $labels.pod $labels.instance }} has repaired itself too often, and must be restarted."
          runbook: docs/runbook.md#sglangguardrepairsexhausted
          runbook_url: docs/runbook.md#sglangguardrepairsexhausted

      # --guard-pool clamp is one of the fixes. Without the guard, SGLang's own two gauges are compared.
      - alert: SGLangGuardPoolBelowContext
        expr: |
          (
            sglang_guard_capacity_tokens < sglang_guard_context_tokens
            unless on (namespace, job, instance, worker_addr) (
              sglang_guard_info{pool="clamp"}
              and on (namespace, job, instance, worker_addr) sglang_guard_enforcing{check="pool"} == 1
            )
          )
          or (
            min by (namespace, job, instance, worker_addr, pod, sglang_role) (
              sglang:max_total_num_tokens < sglang:context_len or sglang_max_total_num_tokens < sglang_context_len
            )
            unless on (namespace, job, instance, worker_addr) sglang_guard_info
          )
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The KV pool of {{ or $labels.worker_addr $labels.pod $labels.instance }} admits {{ $value | printf \"%.0f\" }} tokens, less than its context."
          runbook: docs/runbook.md#sglangguardpoolbelowcontext
          runbook_url: docs/runbook.md#sglangguardpoolbelowcontext

      # Traffic is taken from SGLang's own counters, which need no hook and leave out health checks. First tokens
      # alone would count refused requests on older releases; generated tokens alone, a worker that is draining.
      - alert: SGLangGuardNothingVerified
        expr: |
          sglang_guard_info{role="decode"} == 1
          and on (namespace, job, instance, worker_addr) (
            rate(sglang:time_to_first_token_seconds_count[5m]) > 0
            or rate(sglang_time_to_first_token_seconds_count[5m]) > 0
          )
          and on (namespace, job, instance, worker_addr) (
            rate(sglang:generation_tokens_total[5m]) > 0 or rate(sglang_generation_tokens_total[5m]) > 0
          )
          unless on (namespace, job, instance, worker_addr) rate(sglang_guard_handoffs_total{result="verified"}[10m]) > 0
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "{{ or $labels.worker_addr $labels.pod $labels.instance }} answers requests, but verifies no KV hand-off."
          runbook: docs/runbook.md#sglangguardnothingverified
          runbook_url: docs/runbook.md#sglangguardnothingverified

      - alert: SGLangGuardUnverifiedHandoffs
        expr: |
          increase(sglang_guard_handoffs_total{result="unverified"}[15m]) > 0
          or (
            increase(sglang_guard_kv_digests_total{result!~"verified|mismatch"}[15m]) > 0
            and on (namespace, job, instance, worker_addr) sglang_guard_enabled{protection="kv_digest"} == 1
          )
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ or $labels.worker_addr $labels.pod $labels.instance }} accepts KV hand-offs that it cannot check: {{ $labels.result }}."
          runbook: docs/runbook.md#sglangguardunverifiedhandoffs
          runbook_url: docs/runbook.md#sglangguardunverifiedhandoffs

      # By job and over 15 minutes, so that neither a replaced worker nor a failed scrape restarts the wait.
      - alert: SGLangGuardProtectionUnavailable
        expr: |
          count by (namespace, job, protection) (last_over_time(sglang_guard_protection{state="unavailable"}[15m]) == 1)
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.protection }} is asked for and not in effect on {{ $value }} worker(s) of {{ $labels.job }}."
          runbook: docs/runbook.md#sglangguardprotectionunavailable
          runbook_url: docs/runbook.md#sglangguardprotectionunavailable

      # By job too.
      - alert: SGLangGuardObserveModeLeftOn
        expr: |
          count by (namespace, job, check) (
            label_replace(
              last_over_time(sglang_guard_protection{state="observing"}[15m]) == 1,
              "check", "$1", "protection", "(.+)"
            )
          )
        for: 24h
        labels:
          severity: warning
        annotations:
          summary: "The {{ $labels.check }} check has only observed for a day, now on {{ $value }} worker(s) of {{ $labels.job }}."
          runbook: docs/runbook.md#sglangguardobservemodelefton
          runbook_url: docs/runbook.md#sglangguardobservemodelefton

      - alert: SGLangGuardWorkerUnguarded
        expr: |
          group by (namespace, job, instance, worker_addr, pod, sglang_role) (sglang:context_len or sglang_context_len)
          unless on (namespace, job, instance, worker_addr) sglang_guard_info
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ or $labels.worker_addr $labels.pod $labels.instance }} runs SGLang without the guard."
          runbook: docs/runbook.md#sglangguardworkerunguarded
          runbook_url: docs/runbook.md#sglangguardworkerunguarded

      - alert: SGLangGuardUntestedSGLang
        expr: |
          count by (namespace, job, sglang_version) (
            sglang_guard_info == 1 and on (namespace, job, instance, worker_addr) sglang_guard_untested_sglang == 1
          )
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} worker(s) of {{ $labels.job }} run SGLang {{ $labels.sglang_version }}, which the guard was not tested on."
          runbook: docs/runbook.md#sglangguarduntestedsglang
          runbook_url: docs/runbook.md#sglangguarduntestedsglang

      # Every cancelled request holds pages for a moment, so look at the floor. It stops rising at the limit.
      - alert: SGLangGuardHeldPagesGrowing
        expr: |
          max without (rank) (
            (
              min_over_time(sglang_guard_held_pages[5m]) > min_over_time(sglang_guard_held_pages[5m] offset 15m)
            ) > ignoring (rank) group_left () 0.1 * sglang_guard_held_pages_limit
            or min_over_time(sglang_guard_held_pages[5m]) > ignoring (rank) group_left () 0.5 * sglang_guard_held_pages_limit
          )
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ or $labels.worker_addr $labels.pod $labels.instance }} has held {{ $value | printf \"%.0f\" }} or more KV pages for minutes, waiting for prefill to stop writing."
          runbook: docs/runbook.md#sglangguardheldpagesgrowing
          runbook_url: docs/runbook.md#sglangguardheldpagesgrowing

      - alert: SGLangGuardPagesFreedUnprotected
        expr: increase(sglang_guard_holds_total{outcome="timed_out"}[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ or $labels.worker_addr $labels.pod $labels.instance }} reused KV pages that a prefill might still have written."
          runbook: docs/runbook.md#sglangguardpagesfreedunprotected
          runbook_url: docs/runbook.md#sglangguardpagesfreedunprotected

      # Over 20 requests, and a share that is 10 points above the last day's. A fleet without a past starts from none.
      # Under auto and none such requests are normal. There it fires only if over 1,000 requests had a tenant in that day.
      - alert: SGLangGuardAnonymousRequests
        expr: |
          sum by (namespace, job) (increase(sglang_guard_tenant_requests_total{identity="anonymous"}[5m])) > 20
          and
          sum by (namespace, job) (increase(sglang_guard_tenant_requests_total{identity="anonymous"}[5m]))
          / sum by (namespace, job) (increase(sglang_guard_tenant_requests_total[5m]))
          > 0.1 + (
            sum by (namespace, job) (increase(sglang_guard_tenant_requests_total{identity="anonymous"}[1d] offset 30m))
            / (sum by (namespace, job) (increase(sglang_guard_tenant_requests_total[1d] offset 30m)) > 0)
            or 0 * sum by (namespace, job) (sglang_guard_tenant_requests_total)
          )
          unless on (namespace, job) (
            sglang_guard_info{tenant_source=~"auto|none"} == 1
            unless on (namespace, job)
            sum by (namespace, job) (increase(sglang_guard_tenant_requests_total{identity="identified"}[1d] offset 30m)) > 1000
          )
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Workers of {{ $labels.job }} counted {{ $value | printf \"%.0f\" }} requests without a tenant in 5 minutes."
          runbook: docs/runbook.md#sglangguardanonymousrequests
          runbook_url: docs/runbook.md#sglangguardanonymousrequests

      - alert: SGLangGuardSettingsRejected
        expr: sglang_guard_settings_rejected == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ or $labels.worker_addr $labels.pod $labels.instance }} does not use its changed settings or tenant files."
          runbook: docs/runbook.md#sglangguardsettingsrejected
          runbook_url: docs/runbook.md#sglangguardsettingsrejected

      # The chart's CronJob, as kube-state-metrics sees it: its last run has ended, and no success has come since it began.
      - alert: SGLangGuardDrillFailed
        expr: |
          max by (namespace, cronjob) (kube_cronjob_status_last_schedule_time{cronjob=~".+-guard-drill"})
          unless on (namespace, cronjob) (
            kube_cronjob_status_last_successful_time >= kube_cronjob_status_last_schedule_time
            or kube_cronjob_status_active > 0
          )
        labels:
          severity: warning
        annotations:
          summary: "The last run of {{ $labels.cronjob }} did not pass."
          runbook: docs/runbook.md#sglangguarddrillfailed
          runbook_url: docs/runbook.md#sglangguarddrillfailed

      # Bad hand-offs have their own alert, and peer_refused repeats what the other leg has counted.
      - alert: SGLangGuardRejectionBurst
        expr: |
          sum by (namespace, job, reason) (
            increase(sglang_guard_rejections_total{reason!~".+_mismatch|.+_receipt|other_format|kv_digest|write_check|guard_error|peer_refused"}[5m])
          ) > 20
          unless
          sum by (namespace, job, reason) (increase(sglang_guard_rejections_total[5m]))
          < on (namespace, job) group_left ()
          0.05 * sum by (namespace, job) (increase(sglang:num_requests_total[5m]) or increase(sglang_num_requests_total[5m]))
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "Workers of {{ $labels.job }} rejected {{ $value | printf \"%.0f\" }} requests in 5 minutes: {{ $labels.reason }}."
          runbook: docs/runbook.md#sglangguardrejectionburst
          runbook_url: docs/runbook.md#sglangguardrejectionburst
