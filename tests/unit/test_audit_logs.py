"""Finding workers in logs: other formats, older releases, and logs that hide something."""

import gzip
import json
import time

import pytest

from sglang_guard.inspect.audit import logs
from sglang_guard.inspect.findings import BadInput
from tests.unit.audit_logs import guarded, log, ordinary, run_on_logs  # noqa: F401


def pools(report):
    return sorted((worker["role"], worker["pool_tokens"]) for worker in report.workers)


def prefixed(prefix, text):
    return "".join(f"{prefix}{line}\n" for line in text.splitlines())


@pytest.mark.parametrize("lost", ["server_args=", "is active", "sglang-guard protections"])
def test_a_log_that_lacks_a_line_does_not_pass(run, lost):
    assert run("".join(line for line in ordinary().splitlines(True) if lost not in line)).code != 0


def test_a_log_cut_anywhere_does_not_pass(run):
    text = ordinary()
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


def test_the_release_just_before_the_oldest(run):
    report = run(log("0.5.17-prefill"))
    assert (pools(report), report["release"]["detail"]) == (
        [("prefill", 512)],
        "SGLang before 0.5.18 has not been measured.",
    )
    assert {report.result(check) for check in ("guard", "pool", "checksum", "canary")} == {"finding"}


def old_log(arguments, pool="max_total_num_tokens=41000, max_prefill_tokens=16384, max_running_requests=2049"):
    """As releases up to 0.4.6 write it: each rank logs the pool, and the line ends with the context."""
    lines = [f"] server_args=ServerArgs(model_path='/models/made-up', tp_size=2, {arguments})"]
    lines += [f" TP{rank}] {pool}, context_len=131072" for rank in range(2)]
    return prefixed("[2025-01-10 08:00:00", "\n".join([*lines, "] The server is fired up and ready to roll!"]))


def test_a_release_from_before_disaggregation(run):
    report = run(old_log("disable_radix_cache=False"))
    assert (report.code, pools(report), report.workers[0]["sglang_version"]) == (1, [("ordinary", 41000)], None)
    assert report["pool"]["data"] == {"too_long_tokens": {"from": 40994, "to": 131072}}
    assert "needs SGLang 0.5.18 or later" in report["guard"]["detail"]
    assert "--guard-pool" not in report["pool"]["remedy"]
    assert [row["check"] for row in report.findings if row["result"] == "inconclusive"] == ["release"]


@pytest.mark.parametrize("tier", ["hicache_storage_backend='mooncake'", "enable_lmcache=True"])
def test_an_old_decode_with_a_storage_tier(run, tier):
    arguments = "page_size=1, disaggregation_mode='decode', disaggregation_transfer_backend='nixl', "
    arguments += f"allow_auto_truncate=False, disable_radix_cache=False, {tier}"
    report = run(old_log(arguments, "max_total_num_tokens=131200, chunked_prefill_size=8192"))
    assert {report.result(check) for check in ("guard", "pool", "storage", "deferred release")} == {"finding"}
    assert (report.result("canary"), "cut short" in report.text) == ("not run", False)


def test_an_old_line_that_is_cut_says_nothing_of_what_it_lacks(run):
    assert run(old_log("disable_radix_cache=False").replace("False)", "Fa")).result("storage") == "inconclusive"


def dynamo(name, ready):
    """Dynamo's format has no ranks, and SGLang's Engine logs its arguments twice."""
    arguments, *rest = (line.partition("] ")[2] for line in log(name).splitlines()[:-2])
    lines = [f"engine.__init__: {arguments}", f"engine._launch_subprocesses: {arguments}"]
    lines += [f"scheduler.__init__: {line}" for line in rest if "is active" not in line]
    return prefixed("2026-09-01T10:00:00.100000Z  INFO ", "\n".join([*lines, ready]))


@pytest.mark.parametrize(("name", "pool"), [("0.5.19-prefill", 512), ("data-parallel", 2048)])
def test_dynamos_log(run, name, pool):
    message = "Successfully registered LLM with runtime config"
    text = dynamo(name, f"register._register_model_with_runtime_config: {message}")
    as_json = "".join(
        json.dumps({"time": line[:27], "level": "INFO", "message": line.partition(": ")[2]}) + "\n"
        for line in text.splitlines()
    )
    for form in (text, as_json, text.replace(message, "done"), prefixed("worker-0 main ", text)):
        report = run(form)
        assert (pools(report), report["guard"]["detail"]) == ([("prefill", pool)], "Not active.")


def test_each_pod_of_a_collectors_export_keeps_its_own_pool_in_either_order(run):
    records = sorted(
        (at, json.dumps({"log": line, "kubernetes": {"pod_name": role}}))
        for role in ("prefill", "decode")
        for at, line in enumerate(log(f"0.5.19-{role}").splitlines())
    )
    for order in (records, records[::-1]):
        report = run("\n".join(record for _, record in order))
        assert pools(report) == [("decode", 1400), ("prefill", 512)]
        assert {row["detail"] for row in report.findings if row["check"] == "guard"} == {"Not active."}


def test_no_break_spaces_change_nothing(run):
    text = guarded("prefill")
    assert run(text.replace(" ", "\xa0")).text == run(text).text


@pytest.mark.parametrize(
    ("prefix", "line"),
    [
        ("[pod/{}/sglang] ", "[2026-12-25 14:00:00 TP0] Prefill batch, #new-seq: 1"),
        ("[pod/{}/sglang] ", "[2026-12-25 14:00:00] The server is fired up and ready to roll!"),
        ("[pod/{}/sglang] ", "Traceback (most recent call last):"),
        ("{} sglang ", "2026-12-25T14:00:00.100000Z  INFO scheduler.log_prefill_stats: Prefill batch"),
    ],
)
def test_a_source_without_start_up_lines_is_named_and_nothing_passes(run, prefix, line):
    sound = prefixed(prefix.format("prefill-0"), ordinary())
    assert run(sound).code == 0
    report = run(sound + prefixed(prefix.format("prefill-1"), line))
    assert (report.code, "prefill-1" in report["log"]["detail"]) == (3, True)


def test_lines_that_are_no_workers_hide_nothing(run):
    journal = prefixed("Dec 25 13:29:00 gpu-7 python[70]: ", ordinary())
    assert run(f"-- Boot 1 --\nDec 25 13:28:00 gpu-7 systemd[1]: Started SGLang.\n{journal}").code == 0
    assert run("Name | Value\n" + ordinary()).code == 0


def test_lines_that_ray_has_folded_may_hide_workers(run):
    text = prefixed("(Worker pid=70) ", ordinary())
    assert run(text).code == 0
    report = run(text.replace(" GB\n", " GB [repeated 3x across cluster]\n"))
    assert (report.code, "RAY_DEDUP_LOGS=0" in report["log"]["remedy"]) == (3, True)


@pytest.mark.parametrize("piece", ["\\'", '\\"', "(", "a=1, ", " "])
@pytest.mark.parametrize("start", ["server_args={", "server_args=ServerArgs(", "max_total_num_tokens=1, ", ""])
def test_a_long_odd_line_takes_no_time(run, start, piece):
    began = time.process_time()
    assert run(f"[2026-12-25 14:00:00] {start}{piece * (400_000 // len(piece))}\n").code in (1, 3)
    assert time.process_time() - began < 3


def test_start_up_lines_have_a_limit(run, monkeypatch):
    monkeypatch.setattr(logs, "MAX_STARTUP_LINES", 20)
    with pytest.raises(BadInput, match="limit of 20 start-up lines"):
        run((log("0.5.19-prefill") + "\n") * 5)
