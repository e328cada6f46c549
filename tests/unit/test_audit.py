"""The checklist, on lines cut from real start-up logs."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sglang_guard.inspect import audit, files, limits, worker
from sglang_guard.inspect.audit import coverage, startup_lines
from sglang_guard.inspect.findings import BadInput
from sglang_guard.policy.capacity import Limits
from sglang_guard.policy.releases import TESTED
from tests.lab.faults.scenarios import COPY_SCENARIOS, SCENARIOS
from tests.unit.audit_logs import DEFAULTS, FIXTURES, PROTECTIONS, guarded, log, ordinary, run_on_logs  # noqa: F401


@given(
    role=st.sampled_from(["prefill", "decode", "ordinary"]),
    pool=st.integers(1, 5000),
    context=st.integers(16, 5000),
    page=st.sampled_from([1, 2, 4, 16, 64]),
    reserved=st.integers(0, 600),
    margin=st.sampled_from([6, 7]),
)
def test_the_arithmetic_is_the_guards(role, pool, context, page, reserved, margin):
    accepted = min(pool, context) - margin
    guards = Limits(role, pool, context, page, reserved if role == "decode" else 0, accepted)
    ours = limits.sizes(pool, context, accepted, page, reserved if role == "decode" else None)
    names = ("capacity", "input_limit", "pool_needed", "short")
    assert [getattr(ours, name) for name in names] == [getattr(guards, name) for name in names]


def test_every_tested_release_has_data_and_can_be_recognised():
    assert coverage.releases() == list(TESTED) == list(reversed(startup_lines.RELEASES))


@pytest.mark.parametrize("release", TESTED)
def test_a_stock_prefill_of_each_release(run, release):
    report = run(log(f"{release}-prefill"))
    [found] = report.workers
    limit = 506 if release == "1.0.1" else 505
    assert (found["sglang_version"], found["role"], found["input_limit_tokens"]) == (release, "prefill", limit)
    assert report["pool"]["data"] == {"too_long_tokens": {"from": limit + 1, "to": 1024}}
    assert {report.result(check) for check in ("guard", "pool", "faults", "checksum", "canary")} == {"finding"}
    assert "release" not in {row["check"] for row in report.findings}
    incident = {fault["fault"]: fault["outcome"] for fault in report["faults"]["data"]["faults"]}["over_long"]
    assert (report.code, incident) == (1, "leaks" if release in ("0.5.18", "0.5.19") else "hangs")
    assert all(row["remedy"] for row in report.findings if row["result"] == "finding")


def test_the_incidents_own_numbers(run):
    text = log("0.5.19-prefill").replace("tokens=512", "tokens=681280").replace("len=1024", "len=1048576")
    assert "At risk: prompts of 681,274 to 1,048,576 tokens." in run(text)["pool"]["detail"]


def test_limits_that_differ(run):
    report = run(log("0.5.19-prefill"), log("0.5.19-decode", served_model_name="/another/path"))
    assert report.result("limits") == "finding"
    assert "prompts of 506 to 1,017 tokens" in report["limits"]["detail"]


def test_two_models_are_compared_apart(run):
    def pair(model, context):
        texts = (log(f"0.5.19-{role}", served_model_name=model) for role in ("prefill", "decode"))
        return [text.replace("len=1024", f"len={context}") for text in texts]

    rows = [row for row in run(*pair("a", 400), *pair("b", 300)).findings if row["check"] == "limits"]
    assert [(row["target"], row["result"]) for row in rows] == [("Workers of a", "pass"), ("Workers of b", "pass")]


def test_decodes_reserve_counts_against_its_pool(run):
    report = run(log("0.5.19-decode", num_reserved_decode_tokens=512, page_size=16))
    assert (report.result("pool"), report.workers[0]["input_limit_tokens"]) == ("finding", 880)


def test_pages_count_against_a_guarded_prefills_pool(run):
    text = (
        guarded("prefill").replace("'page_size': 1,", "'page_size': 16,").replace("input_limit=506", "input_limit=480")
    )
    assert run(text).workers[0]["capacity_tokens"] == 480


def test_the_tightest_rank_decides(run):
    first, second, rest = log("data-parallel").split("] max_total_num_tokens=2048")
    text = f"{first}] max_total_num_tokens=2048{second}] max_total_num_tokens=900{rest}".replace("is active", "")
    assert [each["pool_tokens"] for each in run(text).workers] == [900]


@pytest.mark.parametrize(
    ("name", "arguments", "check", "result"),
    [
        ("0.5.19-prefill", {"dcp_size": 4}, "pool", "pass"),
        ("0.5.21-prefill", {"dcp_size": 4}, "pool", "finding"),
        ("1.0.1-prefill", {"enable_kv_cache_sharding": True}, "pool", "inconclusive"),
        ("1.0.1-prefill", {"allow_auto_truncate": True}, "truncation", "finding"),
        ("1.0.1-prefill", {"allow_auto_truncate": True, "disaggregation_mode": "null"}, "truncation", "note"),
        ("1.0.1-prefill", {"disaggregation_enable_kv_checksum": True}, "checksum", "inconclusive"),
        ("1.0.1-prefill", {"kv_canary": "raise"}, "canary", "pass"),
        ("1.0.1-prefill", {"disaggregation_transfer_backend": "fake"}, "transfer", "finding"),
        ("0.5.19-prefill", {"hicache_storage_backend": "file"}, "storage", "finding"),
        ("0.5.20-prefill", {"hicache_storage_backend": "file"}, "storage", "pass"),
        ("0.5.20-prefill", {"enable_lmcache": True}, "storage", "finding"),
        ("0.5.21-prefill", {"enable_lmcache": True}, "storage", "pass"),
        ("1.0.1-prefill", {"radix_cache_backend": "flexkv"}, "storage", "finding"),
        ("1.0.1-prefill", {"radix_cache_backend": "acme"}, "storage", "inconclusive"),
        ("0.5.19-decode", {}, "deferred release", "finding"),
        ("0.5.21-prefill", {"disaggregation_mode": "decode"}, "deferred release", "finding"),
    ],
)
def test_one_setting(run, name, arguments, check, result):
    assert run(log(name, **arguments)).result(check) == result


def test_an_ordinary_server_passes_only_with_the_guard(run):
    report = run(log("1.0.1-prefill", disaggregation_mode="null").replace("len=1024", "len=500"))
    assert (report.having("finding"), run(ordinary()).code) == ({"guard", "prefix cache", "faults"}, 0)


def test_one_leg_alone_does_not_pass(run):
    assert ((report := run(guarded("decode"))).code, report.having("inconclusive")) == (3, {"limits"})


@pytest.mark.parametrize("state", ["off", "observing", "unavailable"])
@pytest.mark.parametrize("name", [name for name in DEFAULTS if name != "write_check_restores"])
def test_a_default_protection_that_is_not_in_effect_is_a_finding(run, name, state):
    report = run(guarded("prefill"), guarded("decode", **{name: state}))
    [row] = [row for row in report.findings if (row["check"], row["target"]) == ("guard", "1.log")]
    assert (report.code, row["result"], row["leak"], bool(row["remedy"])) == (1, "finding", name != "pool", True)
    assert report.workers[1]["protections"][name] == state


def test_a_guard_from_before_a_default_protection_is_a_finding(run):
    row = run(guarded("decode").replace('"weights":', '"an older one":'))["guard"]
    assert (row["result"], row["remedy"]) == ("finding", "Upgrade the guard.")


def legs(release, **on_decode):
    """A stock prefill with SGLang's checksum, and a decode like it."""
    both = {"disaggregation_enable_kv_checksum": True}
    return log(f"{release}-prefill", **both), log(
        f"{release}-prefill", disaggregation_mode="decode", **both | on_decode
    )


@pytest.mark.parametrize(
    ("release", "tp_size", "result", "words"),
    [("1.0.1", 1, "pass", "one layout"), ("1.0.1", 4, "finding", "skips"), ("0.5.22", 4, "finding", "aborts")],
)
def test_sglangs_checksum_counts_only_between_equal_layouts(run, release, tp_size, result, words):
    rows = [row for row in run(*legs(release, tp_size=tp_size)).findings if row["check"] == "checksum"]
    assert [(row["result"], words in row["detail"]) for row in rows] == [(result, True)] * 2


@pytest.mark.parametrize("tp_size", [1, 4])
def test_the_digest_is_advised_only_between_equal_layouts(run, tp_size):
    report = run(guarded("prefill"), guarded("decode").replace("'tp_size': 1", f"'tp_size': {tp_size}"))
    assert ("--guard-kv-digest" in report.text, "--disaggregation-enable" in report.text) == (tp_size == 1, False)


@pytest.mark.parametrize(
    ("on_decode", "result"),
    [
        ({}, None),
        ({"model_path": "/models/copy", "served_model_name": "copy"}, "inconclusive"),
        ({"model_path": "/models/tuned", "served_model_name": "tuned", "weight_version": "2"}, "finding"),
    ],
)
def test_logs_that_name_other_weights(run, on_decode, result):
    rows = run(*legs("1.0.1", **on_decode)).findings
    assert next((row["result"] for row in rows if row["check"] == "weights"), None) == result


def test_logs_do_not_show_that_the_keys_or_the_formats_agree(run):
    signed = {"tenant_signing_key_file": "keys"}
    assert run(guarded("prefill", signed), guarded("decode", signed)).having("inconclusive") == {"tenant files"}
    later = re.sub(r"guard \S+ is active", "guard 9.0 is active", guarded("decode"))
    assert run(guarded("prefill"), later).having("inconclusive") == {"format"}


WINDOWED = """\
[2026-09-03 08:00:00] server_args={{'page_size': {}, 'disaggregation_mode': '{}', \
'num_reserved_decode_tokens': 512, 'disable_radix_cache': True}}
[2026-09-03 08:01:00] Use sliding window memory pool. full_layer_tokens=900000, swa_layer_tokens=900000
[2026-09-03 08:01:00] Use sliding window memory pool. full_layer_tokens=200000, swa_layer_tokens={}
[2026-09-03 08:01:10] max_total_num_tokens=200000, chunked_prefill_size=8192, context_len=131072, available_gpu_mem=7
[2026-09-03 08:01:20] The server is fired up and ready to roll!
"""


@pytest.mark.parametrize(
    ("page", "role", "window", "result", "capacity"),
    [
        (1, "decode", 20_000, "finding", 19_488),
        (1, "decode", 131_584, "pass", 199_488),
        (16, "decode", 20_000, "inconclusive", None),
        (1, "prefill", 20_000, "inconclusive", None),
    ],
)
def test_a_sliding_windows_pool_counts(run, page, role, window, result, capacity):
    report = run(WINDOWED.format(page, role, window), flags=["--release", "1.0.1"])
    assert (report.result("pool"), report.workers[0]["capacity_tokens"]) == (result, capacity)
    assert "--max-total-tokens" not in report["pool"]["remedy"]


def test_a_guarded_fleet_passes(run):
    report = run(guarded("prefill"), guarded("decode"))
    assert (report.code, report.result("limits")) == (0, "note")


@pytest.mark.parametrize(
    ("role", "states", "check", "result"),
    [
        ("decode", {"skip": "observing"}, "guard", "finding"),
        ("decode", {"receipt": "observing"}, "faults", "finding"),
        ("decode", {"hold_pages": "off"}, "deferred release", "finding"),
        ("decode", {"kv_digest": "active"}, "checksum", "note"),
        ("decode", {"kv_digest": "active"}, "guard", "inconclusive"),
        ("decode", {"kv_digest": "observing"}, "guard", "finding"),
        ("decode", {"kv_digest": "observing"}, "checksum", "note"),
        ("prefill", {"pool": "observing"}, "pool", "finding"),
        ("prefill", {"pool": "observing"}, "guard", "finding"),
        ("prefill", {"tenants": "active"}, "prefix cache", "pass"),
    ],
)
def test_one_state_of_the_guard(run, role, states, check, result):
    assert run(guarded(role, **states)).result(check) == result


def test_a_short_pool_passes_only_if_it_is_clamped(run):
    assert [run(guarded("prefill", {"pool": pool})).result("pool") for pool in ("clamp", "warn")] == ["pass", "finding"]


def test_what_needs_both_legs(run):
    assert run(guarded("prefill"), guarded("decode", kv_digest="active")).result("both legs") == "finding"
    assert run(log("1.0.1-prefill"), guarded("decode")).result("receipts") == "finding"


def open_faults(report):
    return {fault["fault"] for fault in report["faults"]["data"]["faults"]}


def test_a_fault_is_closed_only_by_the_protection_that_it_needs(run, monkeypatch):
    row = {"title": "Lost", "stock": {"1.0.1": "leaks"}, "guarded": {"1.0.1": "500"}}
    monkeypatch.setitem(coverage._NEEDS, "lost", "a_later_one")
    monkeypatch.setattr(coverage, "_data", lambda: {"bad": ["leaks"], "faults": {"lost": row}})
    monkeypatch.setitem(worker.PROTECTIONS, "a_later_one", ("decode",))
    without = run(guarded("decode", a_later_one="off"))["faults"]
    assert (without["result"], without["remedy"]) == ("finding", "Set --guard-a-later-one on.")
    assert run(guarded("decode", a_later_one="active")).result("faults") == "pass"
    assert run(guarded("prefill", a_later_one="off")).result("faults") == "pass"
    for state, code in {"observing": 1, "unavailable": 1, "a later state": 3}.items():
        report = run(guarded("decode", a_later_one=state))
        assert (report.code, open_faults(report)) == (code, {"lost"})
        assert "Because of a_later_one." in report["guard"]["detail"]


def test_each_fault_of_the_matrix_has_its_protection(run, monkeypatch):
    names = {scenario.__name__ for scenario in (*SCENARIOS, *COPY_SCENARIOS)}
    assert names == {*coverage._NEEDS, *coverage._CHECKED_APART}
    row = {"title": "A slip", "stock": {"1.0.1": "leaks"}}
    monkeypatch.setattr(coverage, "_data", lambda: {"bad": ["leaks"], "faults": {"slip": row}})
    assert [open_faults(run(guarded("decode", ownership=state))) for state in ("active", "off")] == [set(), {"slip"}]


def test_the_write_check_is_named_where_nothing_compares_the_bytes(run):
    row = run(guarded("decode"))["checksum"]
    assert (row["result"], "The write check finds lost writes" in row["detail"]) == ("note", True)


LOST_WRITES = {"lost_write", "lost_layer", "lost_rank"}


def with_argument(text, name):
    return re.sub(rf"'{name}': \w+", f"'{name}': True", text)


def test_the_write_check_closes_lost_writes_and_restores(run):
    assert not open_faults(run(guarded("decode")))
    report = run(guarded("decode", write_check="off", write_check_restores="off"))
    assert open_faults(report) == {*LOST_WRITES, "lost_restore"}
    assert report["faults"]["remedy"] == "Set --guard-write-check on."
    assert open_faults(run(guarded("decode", write_check_restores="unavailable"))) == {"lost_restore"}
    assert open_faults(run(guarded("decode", write_check="off"))) == LOST_WRITES
    assert not open_faults(run(guarded("prefill", write_check="off", write_check_restores="off")))


def test_a_stock_worker_is_told_of_no_setting(run):
    report = run(log("0.5.19-decode", enable_hierarchical_cache=True, disable_radix_cache=False))
    assert open_faults(report) >= {*LOST_WRITES, "lost_restore", "lost_load"}
    assert report["faults"]["remedy"].startswith("Start the worker with")


@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize("name", PROTECTIONS)
def test_any_protection_that_is_unavailable_is_a_finding(run, role, name):
    report = run(guarded(role, **{name: "unavailable"}))
    assert (report.code, report.result("guard"), report["guard"]["leak"]) == (1, "finding", name != "pool")
    assert f"{name} is unavailable. Because of {name}." in report["guard"]["detail"]


def test_another_adapter_is_a_fault_only_with_lora_and_without_the_guard(run):
    stock = log("1.0.1-prefill")
    assert open_faults(run(with_argument(stock, "enable_lora"))) - open_faults(run(stock)) == {"other_adapter"}
    assert not open_faults(run(with_argument(guarded("prefill"), "enable_lora")))


def test_a_lost_load_is_open_only_with_hicache(run):
    for state, faults in {"off": {"lost_load"}, "unavailable": {"lost_load"}, "active": set()}.items():
        text = guarded("prefill", write_check_loads=state)
        assert open_faults(run(with_argument(text, "enable_hierarchical_cache"))) == faults
    report = run(log("1.0.1-prefill", disaggregation_mode="null", enable_hierarchical_cache=True))
    slips = ["dangling", "alias", "double_free", "wrong_match", "stale_row"]
    assert (report.result("faults"), open_faults(report)) == ("finding", {"lost_load", *slips})


def test_the_last_state_in_a_log_counts(run):
    [later] = [line for line in guarded("decode", kv_digest="unavailable").splitlines() if "protections: " in line]
    report = run(guarded("decode", kv_digest="active") + later)
    assert (len(report.workers), report.result("guard")) == (1, "finding")


def test_holds_that_are_not_in_effect_close_nothing(run):
    report = run(guarded("decode", hold_pages="unavailable"))
    assert (report.result("guard"), report.result("deferred release")) == ("finding", "finding")
    assert "late_write" in open_faults(report)


def test_decodes_holds_need_prefills(run):
    rows = run(guarded("prefill", hold_pages="off"), guarded("decode")).findings
    assert [row["target"] for row in rows if "hold_pages is unavailable" in row["detail"]] == ["1.log"]


def test_no_log_shows_that_the_legs_can_compare_their_bytes(run):
    report = run(guarded("prefill", kv_digest="active"), guarded("decode", kv_digest="active"))
    assert (report.code, report.having("inconclusive"), "kv_digest is unconfirmed" in report.text) == (
        3,
        {"guard"},
        True,
    )


def test_a_start_that_the_guard_refused(run):
    report = run(log("refused-decode"))
    assert "It stopped the start-up: the KV pool of this decode worker" in report["guard"]["detail"]
    assert (report.code, report.workers[0]["capacity_tokens"]) == (1, 1008)


def test_a_build_with_other_arguments_never_passes_unasked(run):
    text = ordinary().replace("{'model_path'", "{'acme': <Mode.FAST: (1, ')')>, 'model_path'")
    report = run(text)
    assert (report.code, report.result("release"), report.result("truncation")) == (3, "inconclusive", "pass")
    assert run(text, flags=["--release", "1.0.1"]).code == 0


def test_no_key_is_reported_and_names_stay_text(tmp_path, capsys):
    path = tmp_path / "a\x1b[2J.log"
    path.write_text(log("0.5.19-prefill", api_key="made-up-key", radix_cache_backend="\x1b]0;x\x07"))
    for flags in ([], ["--json"]):
        audit.main([str(path), *flags])
        assert "made-up-key" not in capsys.readouterr().out
    audit.main([str(path)])
    assert all(line.isprintable() for line in capsys.readouterr().out.splitlines())


def test_equal_workers_share_their_rows(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        Path(name).write_text(log("0.5.19-decode"))
    audit.main(["a", "b"])
    out = capsys.readouterr().out
    assert ("\n1 decode: a, b\n" in out, "\na, b\n" in out, out.count("Pool 1,400")) == (True, True, 1)


def test_the_report_begins_with_the_workers_against_the_protections(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    logs = {"<p>": guarded("prefill"), "d": guarded("decode", write_check="off", skip="observing")}
    for name, text in logs.items():
        Path(name).write_text(text)
    assert audit.main([*logs, "--html", "page.html"]) == 1
    table, legend, *_ = capsys.readouterr().out.split("\n\n")
    rows = {name: cells for name, *cells in (re.split("  +", line) for line in table.splitlines())}
    assert (rows["protection"], legend) == (["1 prefill", "2 decode"], "1 prefill: <p>\n2 decode: d")
    wanted = [["active", "active"], ["-", "OFF"], ["active", "OBSERVING"], ["off", "off"]]
    assert [rows[name] for name in ("receipt", "write_check", "skip", "kv_digest")] == wanted
    page = Path("page.html").read_text()
    assert '<th>write_check</th><td class="-">-</td><td class="gap">OFF</td>' in page
    assert ("<dd>&lt;p&gt;</dd>" in page, "may reach another" in page, "Passed." in page) == (True, True, False)


def test_an_overlong_line_is_bad_input(run, monkeypatch):
    monkeypatch.setattr(files, "MAX_LINE", 30_000)
    with pytest.raises(BadInput, match="line 1: the record is over the limit of 30,000 characters"):
        run("x" * 100_000 + "\n" + log("0.5.19-prefill"))


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "not an SGLang"), (b"hello\n", "not an SGLang"), (b"PK\3\4", "ZIP"), (b"\x1f\x8bno", "cannot read")],
)
def test_bad_files(run, content, message):
    with pytest.raises(BadInput, match=message):
        run(content)


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["missing.log"], "No such file"),
        (["."], "Is a directory"),
        (["worker:30000"], "write http://worker:30000"),
        (["ftp://worker:1"], "must look like"),
        (["http://user:made-up@worker"], "^a URL must have no user"),
    ],
)
def test_bad_usage(argv, message):
    with pytest.raises(BadInput, match=message):
        audit.main(argv)


@pytest.mark.parametrize(
    ("argv", "fixture"),
    [(["audit", "-"], "audit/0.5.19-prefill"), (["exposure", "-", "--pool", "512"], "exposure/0.5.19-decode")],
)
def test_it_reads_standard_input_without_torch_or_sglang(argv, fixture):
    absent = "import sys; sys.modules.update(dict.fromkeys('torch sglang numpy scipy requests fastapi'.split()))"
    command = [sys.executable, "-c", f"{absent}; from sglang_guard import cli; cli.main()", *argv]
    data = (FIXTURES.parent / f"{fixture}.log.gz").read_bytes()
    done = subprocess.run(command, input=data, capture_output=True, cwd=Path(__file__).parents[2])
    assert (done.returncode, done.stderr, done.stdout.splitlines()[-1]) == (1, b"", b"Result: finding")
