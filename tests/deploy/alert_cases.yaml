# For `promtool test rules`. test_alerts.py also runs each case as the chart and as a router would label it.
# A worker that is not among a case's alerts must not fire, and its name says why.
rule_files: [../../launch/alerts/rules.yaml]
tests:
  - name: a refused hand-off warns, and one that was let through is critical
    interval: 1m
    input_series:
      - {series: 'sglang_guard_rejections_total{instance="enforcing", reason="kv_digest"}', values: 0x19 1x30}
      - {series: 'sglang_guard_would_reject_total{instance="observing", reason="count_mismatch"}', values: 0x19 1x30}
      - {series: 'sglang_guard_rejections_total{instance="long-prompts", reason="too_long"}', values: 0+1x50}
      - {series: 'sglang_guard_would_reject_total{instance="long-prompts", reason="too_long"}', values: 0+1x50}
    alert_rule_test:
      - {alertname: SGLangGuardHandoffRefused, eval_time: 19m}
      - alertname: SGLangGuardHandoffRefused
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: enforcing, reason: kv_digest, severity: warning}
            exp_annotations:
              summary: "enforcing refused a KV hand-off: kv_digest."
              runbook: docs/runbook.md#sglangguardhandoffrefused
              runbook_url: docs/runbook.md#sglangguardhandoffrefused
          - exp_labels: {instance: observing, reason: count_mismatch, severity: critical}
            exp_annotations:
              summary: "observing only observes, and let a bad KV hand-off through: count_mismatch."
              runbook: docs/runbook.md#sglangguardhandoffrefused
              runbook_url: docs/runbook.md#sglangguardhandoffrefused
      - {alertname: SGLangGuardHandoffRefused, eval_time: 31m}

  - name: a refusal before the first scrape counts, but not again after a gap
    interval: 1m
    input_series:
      - {series: 'sglang_guard_rejections_total{instance="new", reason="missing_receipt"}', values: _x5 1x14 stale _x9 1x30}
      - {series: 'sglang_guard_would_reject_total{instance="new", reason="guard_error"}', values: _x5 1x14 stale _x9 1x30}
      - {series: 'sglang_guard_rejections_total{instance="new-and-clean", reason="missing_receipt"}', values: _x5 0x55}
    alert_rule_test:
      - alertname: SGLangGuardHandoffRefused
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: new, reason: missing_receipt, severity: warning}
            exp_annotations:
              summary: "new refused a KV hand-off: missing_receipt."
              runbook: docs/runbook.md#sglangguardhandoffrefused
              runbook_url: docs/runbook.md#sglangguardhandoffrefused
          - exp_labels: {instance: new, reason: guard_error, severity: critical}
            exp_annotations:
              summary: "new only observes, and let a bad KV hand-off through: guard_error."
              runbook: docs/runbook.md#sglangguardhandoffrefused
              runbook_url: docs/runbook.md#sglangguardhandoffrefused
      - {alertname: SGLangGuardHandoffRefused, eval_time: 16m}
      - {alertname: SGLangGuardHandoffRefused, eval_time: 35m}

  - name: a short pool, with and without the guard
    interval: 1m
    input_series:
      - {series: 'sglang_guard_capacity_tokens{instance="warns"}', values: 681280x9}
      - {series: 'sglang_guard_context_tokens{instance="warns"}', values: 1048576x9}
      - {series: 'sglang_guard_info{instance="warns", pool="warn"}', values: 1x9}
      - {series: 'sglang_guard_enforcing{instance="warns", check="pool"}', values: 1x9}
      - {series: 'sglang_guard_capacity_tokens{instance="observes"}', values: 512x9}
      - {series: 'sglang_guard_context_tokens{instance="observes"}', values: 1024x9}
      - {series: 'sglang_guard_info{instance="observes", pool="clamp"}', values: 1x9}
      - {series: 'sglang_guard_enforcing{instance="observes", check="pool"}', values: 0x9}
      - {series: 'sglang_guard_capacity_tokens{instance="clamps"}', values: 512x9}
      - {series: 'sglang_guard_context_tokens{instance="clamps"}', values: 1024x9}
      - {series: 'sglang_guard_info{instance="clamps", pool="clamp"}', values: 1x9}
      - {series: 'sglang_guard_enforcing{instance="clamps", check="pool"}', values: 1x9}
      - {series: 'sglang:max_total_num_tokens{instance="clamps", tp_rank="0"}', values: 512x9}
      - {series: 'sglang:context_len{instance="clamps", tp_rank="0"}', values: 1024x9}
      - {series: 'sglang_guard_capacity_tokens{instance="just-fits"}', values: 1024x9}
      - {series: 'sglang_guard_context_tokens{instance="just-fits"}', values: 1024x9}
      - {series: 'sglang:max_total_num_tokens{instance="stock", tp_rank="0"}', values: 1000x9}
      - {series: 'sglang:context_len{instance="stock", tp_rank="0"}', values: 1024x9}
      - {series: 'sglang:max_total_num_tokens{instance="stock", tp_rank="1"}', values: 900x9}
      - {series: 'sglang:context_len{instance="stock", tp_rank="1"}', values: 1024x9}
      - {series: 'sglang:max_total_num_tokens{instance="stock-that-fits", tp_rank="0"}', values: 1024x9}
      - {series: 'sglang:context_len{instance="stock-that-fits", tp_rank="0"}', values: 1024x9}
    alert_rule_test:
      - {alertname: SGLangGuardPoolBelowContext, eval_time: 4m}
      - alertname: SGLangGuardPoolBelowContext
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: warns, severity: warning}
            exp_annotations:
              summary: The KV pool of warns admits 681280 tokens, less than its context.
              runbook: docs/runbook.md#sglangguardpoolbelowcontext
              runbook_url: docs/runbook.md#sglangguardpoolbelowcontext
          - exp_labels: {instance: observes, severity: warning}
            exp_annotations:
              summary: The KV pool of observes admits 512 tokens, less than its context.
              runbook: docs/runbook.md#sglangguardpoolbelowcontext
              runbook_url: docs/runbook.md#sglangguardpoolbelowcontext
          - exp_labels: {instance: stock, severity: warning}
            exp_annotations:
              summary: The KV pool of stock admits 900 tokens, less than its context.
              runbook: docs/runbook.md#sglangguardpoolbelowcontext
              runbook_url: docs/runbook.md#sglangguardpoolbelowcontext

  - name: answers without a verified hand-off; health checks alone are not traffic
    interval: 1m
    input_series:
      - {series: 'sglang_guard_info{instance="blind", role="decode"}', values: 1x60}
      - {series: 'sglang:time_to_first_token_seconds_count{instance="blind"}', values: 0+9x60}
      - {series: 'sglang:generation_tokens_total{instance="blind"}', values: 0+90x60}
      - {series: 'sglang_guard_handoffs_total{instance="blind", result="verified"}', values: 0+9x10 90x29 99+9x19}
      - {series: 'sglang_guard_handoffs_total{instance="blind", result="skipped"}', values: 0+6x60}
      - {series: 'sglang_guard_info{instance="verifies", role="decode"}', values: 1x60}
      - {series: 'sglang:time_to_first_token_seconds_count{instance="verifies"}', values: 0+9x60}
      - {series: 'sglang:generation_tokens_total{instance="verifies"}', values: 0+90x60}
      - {series: 'sglang_guard_handoffs_total{instance="verifies", result="verified"}', values: 0+9x60}
      - {series: 'sglang_guard_info{instance="only-health-checks", role="decode"}', values: 1x60}
      - {series: 'sglang:time_to_first_token_seconds_count{instance="only-health-checks"}', values: 1x60}
      - {series: 'sglang:generation_tokens_total{instance="only-health-checks"}', values: 8x60}
      - {series: 'sglang_guard_handoffs_total{instance="only-health-checks", result="verified"}', values: 0x60}
      - {series: 'sglang_guard_handoffs_total{instance="only-health-checks", result="skipped"}', values: 1+6x60}
      - {series: 'sglang_guard_info{instance="only-refusals", role="decode"}', values: 1x60}
      - {series: 'sglang:time_to_first_token_seconds_count{instance="only-refusals"}', values: 1+9x60}
      - {series: 'sglang:generation_tokens_total{instance="only-refusals"}', values: 8x60}
      - {series: 'sglang_guard_info{instance="draining", role="decode"}', values: 1x60}
      - {series: 'sglang:time_to_first_token_seconds_count{instance="draining"}', values: 70x60}
      - {series: 'sglang:generation_tokens_total{instance="draining"}', values: 0+9000x60}
      - {series: 'sglang_guard_info{instance="ordinary", role="ordinary"}', values: 1x60}
      - {series: 'sglang:time_to_first_token_seconds_count{instance="ordinary"}', values: 0+9x60}
      - {series: 'sglang:generation_tokens_total{instance="ordinary"}', values: 0+90x60}
    alert_rule_test:
      - {alertname: SGLangGuardNothingVerified, eval_time: 27m}
      - alertname: SGLangGuardNothingVerified
        eval_time: 31m
        exp_alerts:
          - exp_labels: {instance: blind, role: decode, severity: critical}
            exp_annotations:
              summary: blind answers requests, but verifies no KV hand-off.
              runbook: docs/runbook.md#sglangguardnothingverified
              runbook_url: docs/runbook.md#sglangguardnothingverified
      - {alertname: SGLangGuardNothingVerified, eval_time: 42m}

  - name: hand-offs without a receipt, or without the digest that was asked for
    interval: 1m
    input_series:
      - {series: 'sglang_guard_handoffs_total{instance="optional", result="unverified"}', values: 0x4 1x30}
      - {series: 'sglang_guard_kv_digests_total{instance="unequal", result="unequal_layout"}', values: 0x4 1x30}
      - {series: 'sglang_guard_enabled{instance="unequal", protection="kv_digest"}', values: 1x35}
      - {series: 'sglang_guard_kv_digests_total{instance="digest-off", result="one_side_off"}', values: 0+9x35}
      - {series: 'sglang_guard_enabled{instance="digest-off", protection="kv_digest"}', values: 0x35}
      - {series: 'sglang_guard_enabled{instance="digest-off", protection="scrub"}', values: 1x35}
      - {series: 'sglang_guard_handoffs_total{instance="verifies", result="verified"}', values: 0+9x35}
      - {series: 'sglang_guard_handoffs_total{instance="verifies", result="skipped"}', values: 0+6x35}
      - {series: 'sglang_guard_kv_digests_total{instance="verifies", result="verified"}', values: 0+9x35}
      - {series: 'sglang_guard_enabled{instance="verifies", protection="kv_digest"}', values: 1x35}
    alert_rule_test:
      - {alertname: SGLangGuardUnverifiedHandoffs, eval_time: 9m}
      - alertname: SGLangGuardUnverifiedHandoffs
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: optional, result: unverified, severity: warning}
            exp_annotations:
              summary: "optional accepts KV hand-offs that it cannot check: unverified."
              runbook: docs/runbook.md#sglangguardunverifiedhandoffs
              runbook_url: docs/runbook.md#sglangguardunverifiedhandoffs
          - exp_labels: {instance: unequal, result: unequal_layout, severity: warning}
            exp_annotations:
              summary: "unequal accepts KV hand-offs that it cannot check: unequal_layout."
              runbook: docs/runbook.md#sglangguardunverifiedhandoffs
              runbook_url: docs/runbook.md#sglangguardunverifiedhandoffs
      - {alertname: SGLangGuardUnverifiedHandoffs, eval_time: 21m}

  - name: a day of observing, across a replaced worker
    interval: 5m
    input_series:
      - {series: 'sglang_guard_protection{job="llm", instance="old", protection="receipt", state="observing"}', values: 1x100 stale}
      - {series: 'sglang_guard_protection{job="llm", instance="new", protection="receipt", state="observing"}', values: _x103 1x190 0x9}
      - {series: 'sglang_guard_protection{job="llm", instance="new", protection="pool", state="observing"}', values: _x103 0x200}
      - {series: 'sglang_guard_protection{job="bytes", instance="digest-on", protection="kv_digest", state="observing"}', values: 1x293 0x9}
      - {series: 'sglang_guard_protection{job="bytes", instance="digest-off", protection="kv_digest", state="off"}', values: 1x303}
      - {series: 'sglang_guard_enforcing{job="bytes", instance="digest-off", check="kv_digest"}', values: 0x303}
    alert_rule_test:
      - {alertname: SGLangGuardObserveModeLeftOn, eval_time: 23h}
      - alertname: SGLangGuardObserveModeLeftOn
        eval_time: 24h
        exp_alerts:
          - exp_labels: {job: llm, check: receipt, severity: warning}
            exp_annotations:
              summary: The receipt check has only observed for a day, now on 1 worker(s) of llm.
              runbook: docs/runbook.md#sglangguardobservemodelefton
              runbook_url: docs/runbook.md#sglangguardobservemodelefton
          - exp_labels: {job: bytes, check: kv_digest, severity: warning}
            exp_annotations:
              summary: The kv_digest check has only observed for a day, now on 1 worker(s) of bytes.
              runbook: docs/runbook.md#sglangguardobservemodelefton
              runbook_url: docs/runbook.md#sglangguardobservemodelefton
      - {alertname: SGLangGuardObserveModeLeftOn, eval_time: 25h}

  - name: a protection that is asked for and not in effect, without any traffic
    interval: 1m
    input_series:
      - {series: 'sglang_guard_protection{job="llm", instance="a", protection="hold_pages", state="unavailable"}', values: 1x40 0x9}
      - {series: 'sglang_guard_protection{job="llm", instance="b", protection="hold_pages", state="unavailable"}', values: 1x40 0x9}
      - {series: 'sglang_guard_protection{job="llm", instance="a", protection="scrub", state="unavailable"}', values: 0x50}
      - {series: 'sglang_guard_protection{job="llm", instance="a", protection="scrub", state="off"}', values: 1x50}
      - {series: 'sglang_guard_protection{job="llm", instance="briefly", protection="kv_digest", state="unavailable"}', values: 1x9 stale}
    alert_rule_test:
      - {alertname: SGLangGuardProtectionUnavailable, eval_time: 29m}
      - alertname: SGLangGuardProtectionUnavailable
        eval_time: 30m
        exp_alerts:
          - exp_labels: {job: llm, protection: hold_pages, severity: warning}
            exp_annotations:
              summary: hold_pages is asked for and not in effect on 2 worker(s) of llm.
              runbook: docs/runbook.md#sglangguardprotectionunavailable
              runbook_url: docs/runbook.md#sglangguardprotectionunavailable
      - {alertname: SGLangGuardProtectionUnavailable, eval_time: 42m}

  - name: one alert for a stock worker, whatever its ranks
    interval: 1m
    input_series:
      - {series: 'sglang:context_len{instance="stock", tp_rank="0"}', values: 1024x9}
      - {series: 'sglang:context_len{instance="stock", tp_rank="1"}', values: 1024x9}
      - {series: 'sglang:context_len{instance="guarded", tp_rank="0"}', values: 1024x9}
      - {series: 'sglang_guard_info{instance="guarded", role="prefill"}', values: 1x9}
      - {series: 'up{instance="not-sglang"}', values: 1x9}
    alert_rule_test:
      - {alertname: SGLangGuardWorkerUnguarded, eval_time: 4m}
      - alertname: SGLangGuardWorkerUnguarded
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: stock, severity: critical}
            exp_annotations:
              summary: stock runs SGLang without the guard.
              runbook: docs/runbook.md#sglangguardworkerunguarded
              runbook_url: docs/runbook.md#sglangguardworkerunguarded

  - name: one alert for each untested version
    interval: 1m
    input_series:
      - {series: 'sglang_guard_info{job="llm", instance="a", sglang_version="1.1.0"}', values: 1x20}
      - {series: 'sglang_guard_untested_sglang{job="llm", instance="a"}', values: 1x20}
      - {series: 'sglang_guard_info{job="llm", instance="b", sglang_version="1.1.0"}', values: 1x20}
      - {series: 'sglang_guard_untested_sglang{job="llm", instance="b"}', values: 1x20}
      - {series: 'sglang_guard_info{job="llm", instance="tested", sglang_version="1.0.1"}', values: 1x20}
      - {series: 'sglang_guard_untested_sglang{job="llm", instance="tested"}', values: 0x20}
    alert_rule_test:
      - {alertname: SGLangGuardUntestedSGLang, eval_time: 14m}
      - alertname: SGLangGuardUntestedSGLang
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: llm, sglang_version: 1.1.0, severity: warning}
            exp_annotations:
              summary: 2 worker(s) of llm run SGLang 1.1.0, which the guard was not tested on.
              runbook: docs/runbook.md#sglangguarduntestedsglang
              runbook_url: docs/runbook.md#sglangguarduntestedsglang

  - name: held pages that pile up, or stay at the limit
    interval: 1m
    input_series:
      - {series: 'sglang_guard_held_pages{instance="growing", rank="0"}', values: 0x20 10+10x19 200x9 0x9}
      - {series: 'sglang_guard_held_pages{instance="growing", rank="1"}', values: 0x20 20+10x19 210x9 0x9}
      - {series: 'sglang_guard_held_pages_limit{instance="growing"}', values: 1000x60}
      - {series: 'sglang_guard_held_pages{instance="full", rank="0"}', values: 1000x50 0x9}
      - {series: 'sglang_guard_held_pages_limit{instance="full"}', values: 1000x60}
      - {series: 'sglang_guard_held_pages{instance="one-wave", rank="0"}', values: 0x33 900x3 0x22}
      - {series: 'sglang_guard_held_pages_limit{instance="one-wave"}', values: 1000x60}
      - {series: 'sglang_guard_held_pages{instance="steady", rank="0"}', values: 200x60}
      - {series: 'sglang_guard_held_pages_limit{instance="steady"}', values: 1000x60}
      - {series: 'sglang_guard_held_pages{instance="a-handful", rank="0"}', values: 0+1x60}
      - {series: 'sglang_guard_held_pages_limit{instance="a-handful"}', values: 1000x60}
    alert_rule_test:
      - {alertname: SGLangGuardHeldPagesGrowing, eval_time: 4m}
      - alertname: SGLangGuardHeldPagesGrowing
        eval_time: 46m
        exp_alerts:
          - exp_labels: {instance: growing, severity: warning}
            exp_annotations:
              summary: growing has held 210 or more KV pages for minutes, waiting for prefill to stop writing.
              runbook: docs/runbook.md#sglangguardheldpagesgrowing
              runbook_url: docs/runbook.md#sglangguardheldpagesgrowing
          - exp_labels: {instance: full, severity: warning}
            exp_annotations:
              summary: full has held 1000 or more KV pages for minutes, waiting for prefill to stop writing.
              runbook: docs/runbook.md#sglangguardheldpagesgrowing
              runbook_url: docs/runbook.md#sglangguardheldpagesgrowing
      - {alertname: SGLangGuardHeldPagesGrowing, eval_time: 52m}

  - name: a copy that left a mark, on any kind of worker
    interval: 1m
    input_series:
      - {series: 'sglang_guard_write_checks_total{instance="lossy", copy="load", result="unwritten"}', values: 0x19 1x30}
      - {series: 'sglang_guard_rejections_total{instance="lossy", reason="write_check"}', values: 0x19 1x30}
      - {series: 'sglang_guard_write_checks_total{instance="sound", copy="load", result="written"}', values: 0+9x50}
    alert_rule_test:
      - {alertname: SGLangGuardUnwrittenKV, eval_time: 19m}
      - {alertname: SGLangGuardHandoffRefused, eval_time: 20m}
      - alertname: SGLangGuardUnwrittenKV
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: lossy, copy: load, result: unwritten, severity: warning}
            exp_annotations:
              summary: "On lossy, a copy left KV memory unwritten: load."
              runbook: docs/runbook.md#sglangguardunwrittenkv
              runbook_url: docs/runbook.md#sglangguardunwrittenkv

  - name: the ledger's findings, and its bound on repairs
    interval: 1m
    input_series:
      - {series: 'sglang_guard_recomputed_total{instance="mended", reason="ownership"}', values: 0x19 1x30}
      - {series: 'sglang_guard_recomputed_total{instance="lossy", reason="write_check"}', values: 0x19 1x30}
      - {series: 'sglang_guard_rejections_total{instance="new", reason="ownership"}', values: _x20 1x30}
      - {series: 'sglang_guard_would_reject_total{instance="lenient", reason="ownership"}', values: 0x19 1x30}
      - {series: 'sglang_guard_ownership_unhealthy{instance="mended"}', values: 0x39 1x10}
    alert_rule_test:
      - {alertname: SGLangGuardForeignKV, eval_time: 19m}
      - {alertname: SGLangGuardRepairsExhausted, eval_time: 39m}
      - alertname: SGLangGuardForeignKV
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: mended, reason: ownership, severity: warning}
            exp_annotations:
              summary: "On mended, a request read KV that was not its own. Nothing of that left the worker."
              runbook: docs/runbook.md#sglangguardforeignkv
              runbook_url: docs/runbook.md#sglangguardforeignkv
          - exp_labels: {instance: new, reason: ownership, severity: warning}
            exp_annotations:
              summary: "On new, a request read KV that was not its own. Nothing of that left the worker."
              runbook: docs/runbook.md#sglangguardforeignkv
              runbook_url: docs/runbook.md#sglangguardforeignkv
          - exp_labels: {instance: lenient, reason: ownership, severity: critical}
            exp_annotations:
              summary: "lenient only observes, and answered from KV that was not the request's own."
              runbook: docs/runbook.md#sglangguardforeignkv
              runbook_url: docs/runbook.md#sglangguardforeignkv
      - alertname: SGLangGuardRepairsExhausted
        eval_time: 40m
        exp_alerts:
          - exp_labels: {instance: mended, severity: warning}
            exp_annotations:
              summary: "mended has repaired itself too often, and must be restarted."
              runbook: docs/runbook.md#sglangguardrepairsexhausted
              runbook_url: docs/runbook.md#sglangguardrepairsexhausted

  - name: a hold that timed out, and not one that a lease ended
    interval: 1m
    input_series:
      - {series: 'sglang_guard_holds_total{instance="unprotected", outcome="timed_out"}', values: 0x19 1x30}
      - {series: 'sglang_guard_holds_total{instance="leased", outcome="lease_expired"}', values: 0x19 9x30}
    alert_rule_test:
      - alertname: SGLangGuardPagesFreedUnprotected
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: unprotected, outcome: timed_out, severity: warning}
            exp_annotations:
              summary: unprotected reused KV pages that a prefill might still have written.
              runbook: docs/runbook.md#sglangguardpagesfreedunprotected
              runbook_url: docs/runbook.md#sglangguardpagesfreedunprotected
      - {alertname: SGLangGuardPagesFreedUnprotected, eval_time: 36m}

  - name: anonymous requests surge when they are many, and more than usual
    interval: 1m
    input_series:
      - {series: 'sglang_guard_tenant_requests_total{job="header-lost", instance="a", identity="anonymous"}', values: 0x59 10+10x30}
      - {series: 'sglang_guard_tenant_requests_total{job="header-lost", instance="a", identity="identified"}', values: 0+10x59 590x30}
      - {series: 'sglang_guard_tenant_requests_total{job="never-set", instance="b", identity="anonymous"}', values: _x59 0+10x30}
      - {series: 'sglang_guard_tenant_requests_total{job="as-usual", instance="c", identity="anonymous"}', values: 0+10x90}
      - {series: 'sglang_guard_tenant_requests_total{job="as-usual", instance="c", identity="identified"}', values: 0+10x90}
      - {series: 'sglang_guard_tenant_requests_total{job="busy", instance="d", identity="anonymous"}', values: 0x59 10+10x30}
      - {series: 'sglang_guard_tenant_requests_total{job="busy", instance="d", identity="identified"}', values: 0+1000x90}
      - {series: 'sglang_guard_tenant_requests_total{job="few", instance="e", identity="anonymous"}', values: 0x59 2+2x30}
    alert_rule_test:
      - {alertname: SGLangGuardAnonymousRequests, eval_time: 64m}
      - alertname: SGLangGuardAnonymousRequests
        eval_time: 70m
        exp_alerts:
          - exp_labels: {job: header-lost, severity: warning}
            exp_annotations:
              summary: Workers of header-lost counted 50 requests without a tenant in 5 minutes.
              runbook: docs/runbook.md#sglangguardanonymousrequests
              runbook_url: docs/runbook.md#sglangguardanonymousrequests
          - exp_labels: {job: never-set, severity: warning}
            exp_annotations:
              summary: Workers of never-set counted 50 requests without a tenant in 5 minutes.
              runbook: docs/runbook.md#sglangguardanonymousrequests
              runbook_url: docs/runbook.md#sglangguardanonymousrequests

  - name: by default, anonymous requests are news only in a fleet that has named its tenants
    interval: 1m
    input_series:
      - {series: 'sglang_guard_info{job="one-tenant", instance="a", tenant_source="auto"}', values: 1x90}
      - {series: 'sglang_guard_tenant_requests_total{job="one-tenant", instance="a", identity="anonymous"}', values: 0x59 10+10x30}
      - {series: 'sglang_guard_tenant_requests_total{job="one-tenant", instance="a", identity="identified"}', values: 0x5 50x84}
      - {series: 'sglang_guard_info{job="shared", instance="b", tenant_source="none"}', values: _x59 1x30}
      - {series: 'sglang_guard_tenant_requests_total{job="shared", instance="b", identity="anonymous"}', values: _x59 0+10x30}
      - {series: 'sglang_guard_info{job="header-lost", instance="c", tenant_source="auto"}', values: 1x90}
      - {series: 'sglang_guard_tenant_requests_total{job="header-lost", instance="c", identity="anonymous"}', values: 0x59 100+100x30}
      - {series: 'sglang_guard_tenant_requests_total{job="header-lost", instance="c", identity="identified"}', values: 0+100x59 5900x30}
    alert_rule_test:
      - alertname: SGLangGuardAnonymousRequests
        eval_time: 70m
        exp_alerts:
          - exp_labels: {job: header-lost, severity: warning}
            exp_annotations:
              summary: Workers of header-lost counted 500 requests without a tenant in 5 minutes.
              runbook: docs/runbook.md#sglangguardanonymousrequests
              runbook_url: docs/runbook.md#sglangguardanonymousrequests

  - name: files that are not used, unless they are soon mended
    interval: 1m
    input_series:
      - {series: 'sglang_guard_settings_rejected{instance="broken"}', values: 0x4 1x10 0x10}
      - {series: 'sglang_guard_settings_rejected{instance="mended"}', values: 0x4 1x2 0x20}
    alert_rule_test:
      - alertname: SGLangGuardSettingsRejected
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: broken, severity: warning}
            exp_annotations:
              summary: broken does not use its changed settings or tenant files.
              runbook: docs/runbook.md#sglangguardsettingsrejected
              runbook_url: docs/runbook.md#sglangguardsettingsrejected
      - {alertname: SGLangGuardSettingsRejected, eval_time: 17m}

  - name: a scheduled drill that has ended without a success, also the first one
    interval: 1m
    input_series:
      - {series: 'kube_cronjob_status_last_schedule_time{instance="k", cronjob="failed-guard-drill"}', values: 10x4 300x10}
      - {series: 'kube_cronjob_status_last_successful_time{instance="k", cronjob="failed-guard-drill"}', values: 20x15}
      - {series: 'kube_cronjob_status_active{instance="k", cronjob="failed-guard-drill"}', values: 0x4 1x2 0x7}
      - {series: 'kube_cronjob_status_last_schedule_time{instance="k", cronjob="first-guard-drill"}', values: _x5 300x10}
      - {series: 'kube_cronjob_status_active{instance="k", cronjob="first-guard-drill"}', values: 0x4 1x2 0x7}
      - {series: 'kube_cronjob_status_last_schedule_time{instance="k", cronjob="passed-guard-drill"}', values: 10x4 300x10}
      - {series: 'kube_cronjob_status_last_successful_time{instance="k", cronjob="passed-guard-drill"}', values: 20x7 470x7}
      - {series: 'kube_cronjob_status_active{instance="k", cronjob="passed-guard-drill"}', values: 0x4 1x2 0x7}
      - {series: 'kube_cronjob_status_last_schedule_time{instance="k", cronjob="somebody-elses-drill"}', values: 10x15}
    alert_rule_test:
      - {alertname: SGLangGuardDrillFailed, eval_time: 6m}
      - alertname: SGLangGuardDrillFailed
        eval_time: 10m
        exp_alerts:
          - exp_labels: {cronjob: failed-guard-drill, severity: warning}
            exp_annotations:
              summary: The last run of failed-guard-drill did not pass.
              runbook: docs/runbook.md#sglangguarddrillfailed
              runbook_url: docs/runbook.md#sglangguarddrillfailed
          - exp_labels: {cronjob: first-guard-drill, severity: warning}
            exp_annotations:
              summary: The last run of first-guard-drill did not pass.
              runbook: docs/runbook.md#sglangguarddrillfailed
              runbook_url: docs/runbook.md#sglangguarddrillfailed

  - name: a burst is many rejections, and many for the traffic
    interval: 1m
    input_series:
      - {series: 'sglang_guard_rejections_total{job="burst", instance="a", reason="too_long"}', values: 0x9 4+4x14 60x9}
      - {series: 'sglang_guard_rejections_total{job="burst", instance="b", reason="too_long"}', values: 0x9 4+4x14 60x9}
      - {series: 'sglang_guard_rejections_total{job="burst", instance="b", reason="peer_refused"}', values: 0+50x35}
      - {series: 'sglang_guard_rejections_total{job="burst", instance="b", reason="count_mismatch"}', values: 0+50x35}
      - {series: 'sglang:num_requests_total{job="burst", instance="a"}', values: 0+100x35}
      - {series: 'sglang_guard_rejections_total{job="all-refused", instance="c", reason="no_tenant"}', values: 0x9 8+8x14 120x9}
      - {series: 'sglang_guard_rejections_total{job="busy", instance="d", reason="too_long"}', values: 0+8x35}
      - {series: 'sglang:num_requests_total{job="busy", instance="d"}', values: 0+1000x35}
      - {series: 'sglang_guard_rejections_total{job="few", instance="e", reason="too_long"}', values: 0+3x35}
    alert_rule_test:
      - {alertname: SGLangGuardRejectionBurst, eval_time: 12m}
      - alertname: SGLangGuardRejectionBurst
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: burst, reason: too_long, severity: warning}
            exp_annotations:
              summary: "Workers of burst rejected 40 requests in 5 minutes: too_long."
              runbook: docs/runbook.md#sglangguardrejectionburst
              runbook_url: docs/runbook.md#sglangguardrejectionburst
          - exp_labels: {job: all-refused, reason: no_tenant, severity: warning}
            exp_annotations:
              summary: "Workers of all-refused rejected 40 requests in 5 minutes: no_tenant."
              runbook: docs/runbook.md#sglangguardrejectionburst
              runbook_url: docs/runbook.md#sglangguardrejectionburst
      - {alertname: SGLangGuardRejectionBurst, eval_time: 30m}
