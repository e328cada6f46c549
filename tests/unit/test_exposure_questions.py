"""Whom must we notify? Selecting and grouping, ambiguous columns, and whether the files cover the period."""

import csv
import json
from datetime import datetime, timedelta

import pytest

from sglang_guard.inspect import exposure
from sglang_guard.inspect.findings import BadInput
from tests.unit import test_exposure
from tests.unit.test_exposure import POOL, full

run = test_exposure.run
ROWS = [
    {"id": "a", "time": "2026-09-01T10:00:00Z", "prompt_tokens": 900_000, "model": "ours", "team": "007", "type": 2},
    {"id": "b", "time": "2026-09-02T10:00:00Z", "prompt_tokens": 900_000, "model": "theirs", "team": "x", "type": 2},
    {"id": "c", "time": "2026-09-03T10:00:00Z", "prompt_tokens": 900_000, "model": "Ours", "team": "=1+1", "type": 2},
    {"id": "d", "time": "2026-09-04T10:00:00Z", "prompt_tokens": 900_000, "model": "ours", "team": "=1+1", "type": 2},
    {"id": "e", "time": "2026-09-05T10:00:00Z", "prompt_tokens": 50, "model": "small", "team": "x", "type": 2},
    {"id": "top-up", "time": "2026-09-06T10:00:00Z", "prompt_tokens": 0, "model": "", "team": "x", "type": 1},
]
PERIOD = "--since 2026-08-27 --until 2026-09-09"


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def table(rows):
    return "".join(",".join(map(str, cells)) + "\n" for cells in [rows[0], *(row.values() for row in rows)])


def nested(rows, store=dict):
    return lines(
        {**{k: v for k, v in row.items() if k != "team"}, "meta": store({"team": row["team"]})} for row in rows
    )


each_format = pytest.mark.parametrize("save", [table, full(lines)])


@each_format
@pytest.mark.parametrize(
    ("flags", "ids", "code"),
    [
        full("--where model=ours", "acd", 1),
        full("--where model=ours --where model=theirs", "abcd", 1),
        ("--where model=ours --where team==1+1", "cd", 1),
        full("--where model=small", "", 0),
        ("--where type=2.0 --where team=x --where id=e", "", 0),
        ("--where model=mistyped", "", 3),
    ],
)
def test_where(run, save, flags, ids, code):
    report = run(save(ROWS), flags=flags)
    assert ("".join(report.ids), report.code) == (ids, code)


@each_format
def test_where_takes_an_accent_in_either_coding(run, save):
    rows = [ROWS[4] | {"team": "caf\u00e9"}, ROWS[0] | {"team": "cafe\u0301"}]
    assert run(save(rows), flags="--where team=Caf\u00e9").ids == ["a"]


@each_format
def test_a_long_request_that_where_cannot_place_is_no_pass(run, save):
    report = run(save([ROWS[4], ROWS[0] | {"model": ""}]), flags="--where model=small")
    assert (report.ids, report.code, report.rows["where"]["data"]["rows"]) == ([], 3, 1)


@pytest.mark.parametrize("save", [*map(full, [table, lines, nested]), lambda rows: nested(rows, json.dumps)])
def test_totals_by_tenant_and_kept_values_as_text(run, save):
    report = run(save(ROWS), flags="--where model=ours --group-by team --keep-column id --csv out.csv")
    assert report.groups == [
        {"fields": {"team": "=1+1"}, "requests": 2, "first": ROWS[2]["time"], "last": ROWS[3]["time"]},
        {"fields": {"team": "007"}, "requests": 1, "first": ROWS[0]["time"], "last": ROWS[0]["time"]},
    ]
    assert report.requests[0]["fields"] == {"id": "a", "team": "007"}
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        kept = [(row["id (kept)"], row["team"]) for row in csv.DictReader(file)]
    assert kept == [("a", "'007"), ("c", "'=1+1"), ("d", "'=1+1")]


def test_kept_values_cannot_act_on_a_terminal(run, capsys):
    run(lines([ROWS[0] | {"team": "\x1b[2J\nx"}]))
    exposure.main(["file0", "--pool", POOL, "--group-by", "team"])
    out = capsys.readouterr().out
    assert (out.count(r"\x1b[2J\nx"), "\x1b" in out) == (2, False)


@each_format
@pytest.mark.parametrize("flags", ["--where nope=1", full("--keep-column nope"), full("--group-by nope")])
def test_a_field_that_no_record_has(run, save, flags):
    with pytest.raises(BadInput, match="no column or field is named 'nope'"):
        run(save(ROWS), flags=flags)


@pytest.mark.parametrize("condition", [full("model"), full("=ours"), "model!=ours"])
def test_a_condition_that_is_none(run, condition):
    with pytest.raises(BadInput, match="is not FIELD=VALUE"):
        run(table(ROWS), flags=f"--where {condition}")


def after_many(save, row):
    """Beyond the rows that are kept for their times."""
    short = [row | {name: 5 for name in row if "token" in name or "cache" in name}]
    return save(short * 2101 + [row] + short * 10)


def test_the_cached_part_of_a_prompt_counts_once(run):
    cases = [
        ({"prompt_tokens": 1000, "prompt_cache_read_tokens": 700_000}, 701_000),
        ({"prompt_tokens": 400_000, "cache_tokens": 300_000, "completion_tokens": 9, "total_tokens": 700_009}, 700_000),
        ({"prompt_tokens": 400_000, "cache_tokens": 300_000, "completion_tokens": 9, "total_tokens": 400_009}, None),
        ({"input_tokens": 400_000, "cache_read_input_tokens": 9, "cache_creation_input_tokens": 300_000}, 700_009),
        ({"prompt_tokens": 400_000, "cache_read_input_tokens": 300_000}, None),
        ({"prompt_tokens": 400_000, "prompt_tokens_details.cached_tokens": 300_000}, None),
        ({"prompt_tokens": 400_000, "cost_of_cached_tokens": 900_000, "max_tokens": 900_000}, None),
        ({"prompt_tokens": 680_000, "completion_tokens": 9000, "total_tokens": 689_000}, None),
        ({"a.prompt_tokens": 900_000, "b.prompt_tokens": 900_001}, 900_000),
        ({"input_tokens": 400, "cache_read": 700_000, "Cache Write": 600}, 701_000),
        ({"input_tokens": 400, "cached": 700_000}, 700_400),
        ({"input_tokens": 700_000, "cached": False, "cache_hit": "MISS"}, 700_000),
    ]
    report = run(lines(counts | {"id": str(at)} for at, (counts, _) in enumerate(cases)))
    lengths = {name: tokens for name, _, tokens in report.found}
    assert (lengths, report.doubts) == ({str(at): length for at, (_, length) in enumerate(cases) if length}, set())
    assert all(name in report.rows["file"]["detail"] for counts, _ in cases for name in counts)
    assert report.rows["file"]["data"]["not_counted"] == ["cost_of_cached_tokens", "max_tokens"]


def test_totals_of_requests_are_not_judged_as_requests(run):
    names = ["num_model_requests", "Requests", "request_count", "api_calls", "count", "usage.total_requests"]
    rows = [{"id": name, "input_tokens": 900_000, name: 400} for name in names]
    single = {"id": "single", "input_tokens": 900_000, "requests": 1, "tools.web_search_requests": 3}
    report = run(lines([*rows, single]))
    assert (report.ids, report.doubts, report.rows["totals"]["data"]["rows"]) == (["single"], {"totals"}, len(names))


@each_format
def test_a_total_that_could_be_an_id_is_no_pass(run, save):
    report = run(save([{"id": "a", "prompt_tokens": 5}, {"id": "Total", "prompt_tokens": 900_000}]))
    assert (report.code, report.doubts) == (3, {"totals"})


LONG = {"prompt_tokens": 900_000, "timestamp": "2026-09-01"}


@each_format
@pytest.mark.parametrize(
    ("row", "flags", "names", "choice"),
    [
        (
            {"a.prompt_tokens": 30, "b.prompt_tokens": 900_000},
            "",
            "a.prompt.*b.prompt",
            "--tokens-column b.prompt_tokens",
        ),
        full({"prompt_tokens": 30, "input_tokens": 900_000}, "", "prompt_t.*input_t", "--tokens-column input_tokens"),
        (
            {"prompt_tokens": 30, "image_tokens": 900_000},
            "",
            r"prompt_tokens\+image_tokens",
            "--tokens-column prompt_tokens+image_tokens",
        ),
        (
            {"prompt_tokens": 400_000, "cache_tokens": 300_000},
            "",
            r"prompt_tokens\+cache_tokens",
            "--tokens-column prompt_tokens+cache_tokens",
        ),
        (
            {"prompt_tokens": 30, "completion_tokens": 9, "total_tokens": 900_000},
            "",
            "prompt_tokens.*total_tokens",
            "--tokens-column total_tokens",
        ),
        (
            LONG | {"a.status_code": 500, "b.status_code": 200},
            "",
            "a.status.*b.status",
            "--status-column b.status_code",
        ),
        (
            LONG | {"start_time": "2026-08-20"},
            "--until 2026-08-25",
            "timestamp.*start_time",
            "--time-column start_time",
        ),
    ],
)
def test_columns_that_disagree_are_the_users_to_choose(run, save, row, flags, names, choice):
    with pytest.raises(BadInput, match=f"line 210[23]: .*{names}.*choose with {choice.split()[0]}"):
        run(after_many(save, row), flags=flags)
    assert len(run(save([row]), flags=f"{flags} {choice}").ids) == 1


def test_a_name_that_fits_two_fields(run):
    with pytest.raises(BadInput, match=r'could mean "asked\.model" and "served\.model"'):
        run(lines([LONG | {"asked": {"model": "a"}, "served": {"model": "b"}}]), flags="--where model=a")


@pytest.mark.parametrize(
    "times",
    [
        (5, 46265.5, 46266.5),
        *map(full, [(46265, 46266, 46267), (0, 400_000_000, 900_000_000), (61000, 62000.5, 63000)]),
    ],
)
def test_times_that_may_be_relative_are_not_dates(run, times):
    report = run(table([{"time": time, "prompt_tokens": 900_000} for time in times]), flags="--since 2026-10-01")
    assert ([time for _, time, _ in report.found], report.doubts) == ([None] * 3, {"period"})


def test_a_spreadsheets_days_are_pointed_out(run):
    report = run(table([{"time": 46266.5, "prompt_tokens": 900_000}]))
    assert (report.found[0][1], "day numbers" in report.rows["times"]["detail"]) == ("2026-09-01T12:00:00Z", True)


def traffic(first, last, minutes=10):
    first, last, step = datetime.fromisoformat(first), datetime.fromisoformat(last), timedelta(minutes=minutes)
    return [{"time": str(first + step * at), "prompt_tokens": 5} for at in range((last - first) // step + 1)]


WEEK_1, WEEK_2 = traffic("2026-08-27 00:07", "2026-09-02 23:57"), traffic("2026-09-03 00:07", "2026-09-09 23:57")


@pytest.mark.parametrize(
    ("contents", "flags", "gaps"),
    [
        full([WEEK_1 + WEEK_2], PERIOD, []),
        ([WEEK_2[::-1], WEEK_1], PERIOD, []),
        full([traffic("2026-08-27 00:01", "2026-09-09 23:59", minutes=1)], PERIOD, []),
        full([traffic("2026-08-27 09:00", "2026-09-09 17:00", minutes=1440)], PERIOD, []),
        full([[WEEK_1[50], WEEK_2[-50]]], PERIOD, []),
        full([WEEK_2], "--since 2026-09-03", []),
        full([WEEK_1], "--until 2026-09-02", []),
        ([WEEK_2], PERIOD, [("08-27T00:00", "09-03T00:07")]),
        full([WEEK_2], "--since 2026-08-27", [("08-27T00:00", "09-03T00:07")]),
        full([WEEK_1], "--until 2026-09-09", [("09-02T23:57", "09-09T23:59")]),
        full([WEEK_1 + WEEK_2[:-18]], PERIOD, [("09-09T20:57", "09-09T23:59")]),
        full([WEEK_1, WEEK_2[18:]], PERIOD, [("09-02T23:57", "09-03T03:07")]),
        ([WEEK_1 + WEEK_2[-3:]], PERIOD, [("09-02T23:57", "09-09T23:37")]),
        full([WEEK_1], "--since 2026-10-01 --until 2026-10-02", [("10-01T00:00", "10-02T23:59")]),
        full([WEEK_2], "--since 2026-01-01 --until 2026-01-02", [("01-01T00:00", "01-02T23:59")]),
    ],
)
def test_it_passes_only_if_the_files_cover_the_period(run, contents, flags, gaps):
    report = run(*map(table, contents), flags=flags)
    found = report.rows["period"]["data"]["gaps"] if "period" in report.rows else []
    assert ([(first[5:16], last[5:16]) for first, last in found], report.code) == (gaps, 3 if gaps else 0)


@pytest.mark.parametrize(
    "about",
    [[{"result_info": {"total_count": 2}}] * 2, full([{"has_more": True}, {"has_more": False}])],
    ids=["total", "more"],
)
def test_one_page_of_several_is_no_pass(run, about):
    pages = [json.dumps({"data": [ROWS[4]], **page}) for page in about]
    assert (run(pages[0]).doubts, run(*pages).code) == ({"pages"}, 0)
