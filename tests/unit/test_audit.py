"""The checklist, on lines cut from real start-up logs."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sglang_guard.config import Settings
from sglang_guard.inspect import audit, files, limits
from sglang_guard.inspect.audit import coverage, logs
from sglang_guard.inspect.findings import BadInput
from sglang_guard.policy.capacity import Limits
from sglang_guard.policy.releases import TESTED

FIXTURES = Path(__file__).parent / "fixtures/audit"


def log(name, **arguments):
    """A fixture's text, with some server arguments changed."""
    text = gzip.decompress((FIXTURES / f"{name}.log.gz").read_bytes()).decode()
    for key, value in arguments.items():
        before, found, after = text.partition(f"'{key}': ")
        assert found
        text = f"{before}{found}{value!r}{after[after.index(',') :]}"
    return text


def guarded(role, arguments=None, **settings):
    shown = Settings(**{"pool": "clamp", **settings}).model_dump(mode="json")
    lines = log(f"guarded-{role}", **arguments or {}).splitlines()
    return "".join(f"{line} settings={json.dumps(shown)}\n" if "is active" in line else f"{line}\n" for line in lines)


class Report:
    def __init__(self, code, text):
        self.code, self.text = code, text
        self.findings, self.workers = (json.loads(text)[key] for key in ("findings", "workers"))

    def __getitem__(self, check):
        [row] = [row for row in self.findings if row["check"] == check]
        return row

    def result(self, check):
        return self[check]["result"]


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*contents, flags=()):
        for number, content in enumerate(contents):
            Path(f"{number}.log").write_bytes(content if isinstance(content, bytes) else content.encode())
        code = audit.main([*(f"{number}.log" for number in range(len(contents))), "--json", *flags])
        return Report(code, capsys.readouterr().out)

    return run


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
    assert coverage.releases() == list(TESTED) == list(reversed(logs.RELEASES))


@pytest.mark.parametrize("release", TESTED)
def test_a_stock_prefill_of_each_release(run, release):
    report = run(log(f"{release}-prefill"))
    [worker] = report.workers
    limit = 506 if release == "1.0.1" else 505
    assert (worker["sglang_version"], worker["role"], worker["input_limit_tokens"]) == (release, "prefill", limit)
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
    text = guarded("prefill", {"page_size": 16}).replace("input_limit=506", "input_limit=480")
    assert run(text).workers[0]["capacity_tokens"] == 480


def test_the_tightest_rank_decides(run):
    first, second, rest = log("data-parallel").split("] max_total_num_tokens=2048")
    text = f"{first}] max_total_num_tokens=2048{second}] max_total_num_tokens=900{rest}".replace("is active", "")
    assert [worker["pool_tokens"] for worker in run(text).workers] == [900]


@pytest.mark.parametrize(
    ("name", "arguments", "check", "result"),
    [
        ("0.5.19-prefill", {"dcp_size": 4}, "pool", "pass"),
        ("0.5.21-prefill", {"dcp_size": 4}, "pool", "finding"),
        ("1.0.1-prefill", {"enable_kv_cache_sharding": True}, "pool", "inconclusive"),
        ("1.0.1-prefill", {"allow_auto_truncate": True}, "truncation", "finding"),
        ("1.0.1-prefill", {"allow_auto_truncate": True, "disaggregation_mode": "null"}, "truncation", "note"),
        ("1.0.1-prefill", {"disaggregation_enable_kv_checksum": True}, "checksum", "pass"),
        ("1.0.1-prefill", {"kv_canary": "raise"}, "canary", "pass"),
        ("1.0.1-prefill", {"disaggregation_transfer_backend": "fake"}, "transfer", "finding"),
        ("0.5.19-prefill", {"hicache_storage_backend": "file"}, "storage", "finding"),
        ("0.5.20-prefill", {"hicache_storage_backend": "file"}, "storage", "pass"),
        ("0.5.20-prefill", {"enable_lmcache": True}, "storage", "finding"),
        ("0.5.21-prefill", {"enable_lmcache": True}, "storage", "pass"),
        ("1.0.1-prefill", {"radix_cache_backend": "flexkv"}, "storage", "finding"),
        ("1.0.1-prefill", {"radix_cache_backend": "acme"}, "storage", "inconclusive"),
        ("0.5.19-decode", {}, "deferred release", "finding"),
        ("0.5.21-prefill", {"disaggregation_mode": "decode"}, "deferred release", "inconclusive"),
        (
            "0.5.21-prefill",
            {"disaggregation_mode": "decode", "disaggregation_transfer_backend": "mori"},
            "deferred release",
            "finding",
        ),
    ],
)
def test_one_setting(run, name, arguments, check, result):
    assert run(log(name, **arguments)).result(check) == result


def test_a_sound_ordinary_server_passes_without_the_guard(run):
    assert run(log("1.0.1-prefill", disaggregation_mode="null").replace("len=1024", "len=500")).code == 0


def test_a_guarded_fleet_passes(run):
    report = run(guarded("prefill"), guarded("decode"))
    assert (report.code, report.result("limits")) == (0, "note")


@pytest.mark.parametrize(
    ("role", "settings", "check", "result"),
    [
        ("decode", {"mode": "observe"}, "guard", "finding"),
        ("decode", {"checks": {"skip": "observe"}}, "guard", "finding"),
        ("decode", {"checks": {"receipt": "observe"}}, "faults", "finding"),
        ("decode", {"receipts": "optional"}, "guard", "finding"),
        ("decode", {"allow_fake_transfer": True}, "guard", "finding"),
        ("decode", {"hold_pages": False}, "deferred release", "inconclusive"),
        ("decode", {"kv_digest": True}, "checksum", "pass"),
        ("decode", {"kv_digest": True, "checks": {"digest": "observe"}}, "checksum", "note"),
        ("prefill", {"pool": "warn"}, "pool", "finding"),
        ("prefill", {"tenant_source": "authorization"}, "prefix cache", "pass"),
    ],
)
def test_one_setting_of_the_guard(run, role, settings, check, result):
    text = guarded(role, **settings).replace("mode=enforce", f"mode={settings.get('mode', 'enforce')}")
    assert run(text).result(check) == result


def test_what_needs_both_legs(run):
    assert run(guarded("prefill"), guarded("decode", kv_digest=True)).result("both legs") == "finding"
    assert run(log("1.0.1-prefill"), guarded("decode")).result("receipts") == "finding"


def test_a_fault_is_closed_only_with_the_setting_that_it_needs(run, monkeypatch):
    row = {"title": "Lost", "stock": {"1.0.1": "leaks"}, "guarded": {"1.0.1": "500"}, "needs": "kv_digest"}
    monkeypatch.setattr(coverage, "_data", lambda: {"bad": ["leaks"], "faults": {"lost": row}})
    without = run(guarded("decode"))["faults"]
    assert (without["result"], without["remedy"]) == ("note", "Turn on --guard-kv-digest.")
    assert run(guarded("decode", kv_digest=True)).result("faults") == "pass"


def test_a_start_that_the_guard_refused(run):
    report = run(log("refused-decode"))
    assert "It stopped the start-up: the KV pool of this decode worker" in report["guard"]["detail"]
    assert (report.code, report.workers[0]["capacity_tokens"]) == (1, 1008)


def test_a_build_with_other_arguments_never_passes_unasked(run):
    text = guarded("decode").replace("{'model_path'", "{'acme': <Mode.FAST: (1, ')')>, 'model_path'")
    report = run(text)
    assert (report.code, report.result("release"), report.result("truncation")) == (3, "inconclusive", "pass")
    assert run(text, flags=["--release", "1.0.1"]).code == 0


@pytest.mark.parametrize("lost", ["server_args=", "is active"])
def test_a_log_that_lacks_a_line_does_not_pass(run, lost):
    assert run("".join(line for line in guarded("decode").splitlines(True) if lost not in line)).code != 0


def test_a_log_cut_anywhere_does_not_pass(run):
    text = guarded("decode")
    for end in [*range(40, text.index("settings="), 997), text.index("settings=") + 30]:
        assert run(text[:end]).code == 3
    assert run(gzip.compress(text.encode())[:-4]).code == 3


def _pieces(line):
    return [line[at : at + 16384] for at in range(0, len(line), 16384)]


def _cri(line):
    *first, last = _pieces(line.rstrip("\n"))
    return "".join(
        f"2026-12-25T10:00:00.1Z stderr {tag} {piece}\n" for tag, piece in [*(("P", p) for p in first), ("F", last)]
    )


WRAPPINGS = {
    "kubectl": lambda line: f"[pod/prefill-0/sglang] 2026-12-25T10:00:00.123456789Z {line}",
    "compose": lambda line: f"\x1b[36mprefill-1  | \x1b[0m{line}",
    "journald": lambda line: f"Dec 25 10:00:{len(line) % 60:02} gpu-7 python[{len(line)}]: {line}",
    "colours": lambda line: "\x1b[32m" + line.replace("] ", "]\x1b[0m ", 1),
    "docker": lambda line: "".join(
        json.dumps({"log": p, "stream": "stderr", "time": "t"}) + "\n" for p in _pieces(line)
    ),
    "journald as JSON": lambda line: json.dumps({"MESSAGE": list(f"\x1b[1m{line.rstrip()}".encode())}) + "\n",
    "containerd": _cri,
    "another format": lambda line: f"INFO 10:00 scheduler.py: {line.partition('] ')[2]}",
}


@pytest.mark.parametrize("wrap", WRAPPINGS.values(), ids=WRAPPINGS)
def test_a_collectors_wrapping_changes_nothing(run, wrap):
    text = guarded("prefill")
    assert run("".join(map(wrap, text.splitlines(True)))).text == run(text).text


@pytest.mark.parametrize(
    "save",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: b"\xff\xe9 noise\n" + text.encode(),
    ],
)
def test_the_way_of_saving_changes_nothing(run, save):
    assert run(save(log("0.5.18-prefill"))).text == run(log("0.5.18-prefill")).text


@pytest.mark.parametrize("prefix", ["[pod/{}/sglang] ", "{}-1  | ", "Dec 25 10:00:00 gpu python[{}]: ", "{}\t"])
def test_interleaved_workers_are_told_apart(run, prefix):
    lines = [
        [prefix.format(at) + line for line in log(f"0.5.19-{role}").splitlines(True)]
        for at, role in enumerate(("prefill", "decode"))
    ]
    mixed = sorted((at, line) for leg in lines for at, line in enumerate(leg))
    workers = run("".join(line.rstrip() + "\n" for _, line in mixed)).workers
    assert sorted((worker["role"], worker["pool_tokens"]) for worker in workers) == [("decode", 1400), ("prefill", 512)]


def test_each_different_start_is_reported_once(run):
    text = log("0.5.19-prefill") + "\n"
    workers = run(text * 3 + text.replace("tokens=512", "tokens=2048")).workers
    assert [worker["pool_tokens"] for worker in workers] == [512, 2048]


def test_a_logged_prompt_cannot_pose_as_a_start(run):
    line = "sglang-guard 9 is active: mode=enforce role=prefill schedulers=1 pool=9999 context=1024 input_limit=1017"
    text = log("0.5.19-prefill")
    forged = (
        f"{text}\n[2026-12-25 10:00:00] Receive: obj=GenerateReqInput(text='[2026-12-25 10:00:00] {line} Uvicorn')\n"
    )
    assert run(forged).text == run(text).text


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
    assert (out.splitlines()[0], out.count("Pool 1,400")) == ("a, b (decode)", 1)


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
        (["grpc://worker:1"], "only http"),
        (["http://user:made-up@worker"], "^a URL cannot be used: it must hold no credentials"),
        (["x", "--timeout", "nan"], "--timeout"),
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
    absent = "import sys; sys.modules.update(dict.fromkeys(['torch', 'sglang', 'numpy', 'psutil', 'fastapi']))"
    command = [sys.executable, "-c", f"{absent}; from sglang_guard import cli; cli.main()", *argv]
    data = (FIXTURES.parent / f"{fixture}.log.gz").read_bytes()
    done = subprocess.run(command, input=data, capture_output=True, cwd=Path(__file__).parents[2])
    assert (done.returncode, done.stderr, done.stdout.splitlines()[-1]) == (1, b"", b"Result: finding")
