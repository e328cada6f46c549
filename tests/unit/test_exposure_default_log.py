"""What SGLang logs without --log-requests, in made-up logs that have its lines' wording."""

import json

import pytest

from tests.unit import test_exposure
from tests.unit.test_exposure import full, lines_of

run = test_exposure.run
PREFILL_BATCH = "Prefill batch, #new-seq: 1, #new-token: 9, #queue-req: 0, #bootstrap-req: 0, #inflight-req: 1, "
DECODE_BATCH = "Decode batch, #running-req: 1, #prealloc-req: 0, #transfer-req: 0, "
TRUNCATED = (
    "Request length is longer than the KV cache pool size or the max context length. Truncated. "
    "len(req.origin_input_ids)=700, max_req_input_len=506."
)
MULTIMODAL = (
    "Multimodal prompt is too long after expanding multimodal tokens. "
    "After expanding len(req.origin_input_ids_unpadded)=20 => 700 >= 506., self.rid='long'"
)


def line(text, time="2026-12-25 16:34:23", ranks=""):
    return f"[{time}{ranks}] {text}\n"


def start(role, time="2026-12-25 16:00:00", **more):
    return line(f"server_args={ {'served_model_name': 'ours', 'disaggregation_mode': role, **more} }", time)


def rejection(name="long", **where):
    message = "Input length (700 tokens) exceeds the maximum allowed length (506 tokens). Use a shorter input."
    return line(f"{message}, self.rid={name!r}", **where)


def refusal(name="long", enforced=True, **where):
    return line(f"sglang_guard refusal {json.dumps({'enforced': enforced, 'request_id': name, 'room': 7})}", **where)


def pod(name, text):
    return "".join(f"[pod/{name}/sglang] {line}" for line in text.splitlines(True))


PREFILL = start("prefill") + line(PREFILL_BATCH)
DECODE = lines_of("text-0-20")[1]


@pytest.mark.parametrize(
    ("log", "name"),
    [
        (PREFILL + rejection(), "long"),
        full(rejection() + PREFILL, "long"),
        full(rejection(), "long"),
        (PREFILL + line(MULTIMODAL), "long"),
        (PREFILL + line(TRUNCATED, ranks=" TP1") + line(TRUNCATED, ranks=" TP0"), None),
        full(PREFILL + rejection(ranks=" PP0 TP0") + rejection(ranks=" PP1 TP0"), "long"),
        (PREFILL + rejection() + refusal(enforced=False), "long"),
        (PREFILL + rejection() + refusal(time="2026-12-26 16:34:23"), "long"),
        (PREFILL + rejection().replace("[2026-12-25 16:34:23]", "2026-12-25T16:34:23.1Z ERROR batch.abort:"), "long"),
        full(
            "".join(json.dumps({"pod": "p", "log": text}) + "\n" for text in [*PREFILL.splitlines(), rejection()]),
            "long",
        ),
    ],
    ids=[
        *("plain", "newest first", "role unknown", "multimodal", "truncated on two ranks", "two pipeline stages"),
        *("guard observing", "id refused on another day", "Dynamo", "Fluent Bit"),
    ],
)
@pytest.mark.parametrize("others", [[], full([DECODE])], ids=["alone", "with decode"])
def test_prefills_rejection_is_listed(run, log, name, others):
    report = run(log, *others, pool="512")
    assert (report.code, report.found) == (1, [(name, "2026-12-25T16:34:23Z", 700)])


@pytest.mark.parametrize(
    "logs",
    [
        full([PREFILL]),
        full([line(PREFILL_BATCH)]),
        [start("prefill") + line('INFO:     10.0.0.1:1 - "POST /generate HTTP/1.1" 200 OK')],
        [PREFILL + rejection() + refusal()],
        [PREFILL + rejection(), start("decode") + DECODE + rejection()],
        full([start("null") + DECODE + rejection()]),
        [PREFILL + line(f"Receive: obj=GenerateReqInput(text={rejection()!r})")],
    ],
    ids=["quiet", "rotated", "no batch", "guarded", "decode rejects too", "ordinary", "quoted in a prompt"],
)
def test_what_passes(run, logs):
    assert run(*logs, pool="512").code == 0


def test_only_an_id_or_a_room_joins_a_rejection_to_decodes_record(run):
    ended = "".join(lines_of("text-0-700")[1].replace("text-0-700", name) for name in ("same", "nameless"))
    log = PREFILL + rejection("same") + rejection("another") + line(TRUNCATED)
    assert sorted(run(log, ended, pool="512").ids) == ["another", "nameless", "same"]


def test_one_refusal_clears_one_rejection_of_its_own_hour(run):
    log = PREFILL + rejection(time="2026-12-24 10:00:00") + rejection() + rejection(time="2026-12-25 16:35:00")
    times = [time for _, time, _ in run(log + refusal(), pool="512").found]
    assert times == ["2026-12-24T10:00:00Z", "2026-12-25T16:35:00Z"]


def test_a_source_that_was_not_judged_is_named(run):
    others = {
        "decode": start("decode") + line(DECODE_BATCH),
        "start-up-only": start("prefill"),
        "role-unknown": line("Prefill batch, #new-seq: 1"),
        "dp-ranks": line(PREFILL_BATCH, ranks=" DP1 TP4"),
        "dp-flag": start("prefill", enable_dp_attention=True) + line(PREFILL_BATCH),
        "unknown": "a format of its own\n",
    }
    log = pod("good", PREFILL) + "".join(map(pod, others, others.values()))
    report = run(log, pool="512")
    assert (report.code, report.rows["file"]["data"]) == (3, {"sources": [f"pod/{name}/sglang" for name in others]})
    assert run(log, flags="--where source=pod/good/sglang", pool="512").code == 0


def test_lines_that_ray_folded_are_no_pass(run):
    folded = f"(Engine pid=1) {DECODE.strip()} [repeated 2x across cluster]\n"
    assert run(folded, pool="512").doubts == {"unreadable"}


def test_totals_by_source_and_model(run):
    log = pod("a", PREFILL + rejection("1") + rejection("2")) + pod("b", PREFILL.replace("ours", "x") + rejection("3"))
    groups = run(log, flags="--group-by source --group-by model", pool="512").groups
    assert [(*group["fields"].values(), group["requests"]) for group in groups] == [
        ("pod/a/sglang", "ours", 2),
        ("pod/b/sglang", "x", 1),
    ]
    assert run(log, flags="--where model=x", pool="512").ids == ["3"]


@pytest.mark.full
def test_one_workers_log_does_not_cover_anothers_rotated_part(run):
    def hours(first, last):
        return "".join(line(PREFILL_BATCH, f"2026-12-25 {hour:02}:00:00") for hour in range(first, last))

    whole, flags = pod("a", hours(0, 24)), "--since 2026-12-25 --until 2026-12-25"
    late = pod("b", hours(12, 24))
    assert run(whole + late, flags=flags).rows["period"]["data"] == {"sources": ["pod/b/sglang"]}
    assert run(whole + late, pod("b", hours(0, 12)), flags=flags).code == 0
    assert run(whole + pod("b", start("prefill", "2026-12-25 11:59:00")) + late, flags=flags).code == 0


def test_a_gateway_and_a_worker_in_one_export(run):
    request = json.dumps({"request_id": "seen", "prompt_tokens": 800, "status": 200}) + "\n"
    report = run(pod("prefill", PREFILL + rejection()) + pod("gateway", request), pool="512")
    assert (report.ids, report.doubts) == (["long", "seen"], set())
