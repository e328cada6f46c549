"""Gateways' exports, made up here, and lines cut from real workers' request logs."""

import csv
import gzip
import json
import random
import sys
from pathlib import Path
from types import SimpleNamespace

import duckdb
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sglang_guard.inspect import exposure
from sglang_guard.inspect.exposure import cells, database, engine_logs, times
from sglang_guard.inspect.findings import BadInput

FIXTURES = Path(__file__).parent / "fixtures/exposure"
POOL = "681280"  # takes prompts of up to 681,273 tokens
HEADER = "request_id,timestamp,prompt_tokens,status,prompt\n"
CLEAN = (
    HEADER + "fits,2026-08-27T10:00:00Z,681273,200,made-up secret\n"
    "late,2026-09-09T23:59:59Z,900000,200,made-up secret\n"
    "edge,2026-09-01T10:00:00Z,681274,200,made-up secret\n"
    "refused,2026-09-02T10:00:00Z,900000,400,made-up secret\n"
    "bare,2026-09-03T10:00:00Z,,413,made-up secret\n"
)
EXPOSED = [("edge", "2026-09-01T10:00:00Z", 681274), ("late", "2026-09-09T23:59:59Z", 900000)]


def full(*values, **options):
    """A case for `make full`. Each run of the command plans its queries anew, which takes a tenth of a second."""
    return pytest.param(*values, marks=pytest.mark.full, **options)


def fixture(name):
    return gzip.decompress((FIXTURES / f"{name}.log.gz").read_bytes()).decode()


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*contents, flags="", pool=POOL):
        for number, content in enumerate(contents):
            Path(f"file{number}").write_bytes(content if isinstance(content, bytes) else content.encode())
        code = exposure.main([*(f"file{at}" for at in range(len(contents))), "--json", "--pool", pool, *flags.split()])
        out = capsys.readouterr().out
        assert "secret" not in out
        report = json.loads(out)
        return SimpleNamespace(
            code=code,
            requests=report["requests"],
            groups=report.get("groups"),
            ids=[request["id"] for request in report["requests"]],
            found=[(request["id"], request["time"], request["prompt_tokens"]) for request in report["requests"]],
            rows={row["check"]: row for row in report["findings"]},
            details=[row["detail"] for row in report["findings"][:-1] if row["result"] == "inconclusive"],
            doubts={row["check"] for row in report["findings"] if row["result"] == "inconclusive"} - {"exposure"},
        )

    return run


def as_lines(shape):
    rows = csv.DictReader(CLEAN.splitlines())
    return "".join(json.dumps(shape(*row.values())) + "\n" for row in rows)


def nested(name, time, tokens, status, prompt):
    usage = {"prompt_tokens": int(tokens)} if tokens else None
    return {"user": {"id": prompt}, "id": name, "startTime": time, "response": {"status": int(status), "usage": usage}}


def anthropic(name, time, tokens, status, _):
    usage = {"input_tokens": 10, "cache_read_input_tokens": int(tokens) - 10} if tokens else {}
    return {"id": name, "created_at": time, "success": status == "200", "usage": usage}


NESTED = as_lines(nested).splitlines(True)
SAVED = {
    "clean": CLEAN,
    "gzip": gzip.compress(CLEAN.encode()),
    "BOM and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": CLEAN.replace("\n", "\r"),
    "UTF-16 and tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "Windows-1252": CLEAN.replace("made", "m\xe4de").encode("cp1252"),
    "semicolons and points": CLEAN.replace(",", ";").replace(";681", ";681.").replace(";900000", ";900.000,00"),
    "thousands": CLEAN.replace("681274", '"681,274"').replace("900000", "900\u202f000"),
    "titles and a total": "Gateway export\nPrompt tokens\n,,,,\n" + CLEAN + "\nTotal,,3162547,,\n",
    "names": CLEAN.replace(HEADER, " Request ID , Time (UTC), INPUT TOKENS, HTTP Status,Prompt\n"),
    "appended": CLEAN.replace(
        "edge,2026-09-01T10:00:00Z,681274,200",
        "status,timestamp,request_id,prompt_tokens,x\n200,2026-09-01T10:00:00Z,edge,681274",
    ).partition("refused")[0],
    "cells of many lines": CLEAN.replace("made-up secret", '"a ""secret"",\nFinish: obj=\nx,y,999999,200,z"'),
    "date and time apart": CLEAN.replace("timestamp", "date,time").replace("T", ","),
    "day first": CLEAN.replace("2026-08-27", "27/08/2026").replace("2026-09-01T", "01/09/2026 "),
    "month first": CLEAN.replace("2026-08-27", "8/27/26").replace("2026-09-01T10:00:00Z", "9/1/26 10:00 AM"),
    "words": CLEAN.replace(",200,", ",Success,").replace(",400,", ",FAILURE,"),
    "nested JSON": as_lines(nested),
    "JSON behind a prefix": "".join(f"[pod/gateway] {line}" for line in as_lines(nested).splitlines(True)),
    "cached tokens apart": as_lines(anthropic),
    "JSON in Docker's": "".join(json.dumps({"log": line, "stream": "stdout"}) + "\n" for line in NESTED),
    "JSON behind a logger's words": "".join(f"[2026-12-01 10:00:00] INFO access {line}" for line in NESTED),
    "JSON in a CSV cell": "@timestamp,@message\n"
    + "".join('{},"{}"\n'.format(json.loads(line)["startTime"], line.strip().replace('"', '""')) for line in NESTED),
    "usage as a string": as_lines(
        lambda a, b, c, d, _: {"id": a, "time": b, "status": d, "usage": json.dumps({"prompt_tokens": c})}
    ),
    "a list": f"[{','.join(NESTED)}]".replace("\n", ""),
    "a list, an item a line": f"[{','.join(NESTED)}]".replace("\n,", ",\n").replace("\n]", "]"),
    "an indented list": json.dumps([*map(json.loads, NESTED)], indent=2),
    "an API's page": json.dumps({"success": False, "result": [*map(json.loads, NESTED)], "total_count": 5}, indent=2),
    "newest first": "".join(reversed(NESTED)),
    "a total in another column": "note," + CLEAN.replace("\n", "\n,") + ",,3162547,1413,Grand total\n",
    "blank lines in a list": json.dumps([*map(json.loads, NESTED)], indent=2).replace("\n", "\n\n"),
}
COMMON = ["gzip", "UTF-16 and tabs", "semicolons and points", "titles and a total", "names", "appended"]
COMMON += ["cells of many lines", "date and time apart", "day first", "cached tokens apart", "JSON in Docker's"]
COMMON += ["JSON behind a logger's words", "usage as a string", "an API's page"]


@pytest.mark.parametrize("name", [name if name in COMMON else full(name) for name in SAVED])
def test_every_way_of_saving_gives_one_result(run, name):
    report = run(SAVED[name])
    assert (report.code, report.found, report.doubts) == (1, EXPOSED, set())


def parquet(query):
    duckdb.sql(query).write_parquet("made-up.parquet")
    return Path("made-up.parquet").read_bytes()


def test_parquet_with_typed_and_nested_columns(run, capsys):
    Path("clean.csv").write_text(CLEAN)
    content = parquet("""select request_id, timestamp::timestamptz as created_at, prompt as "a""; drop table x; --",
        {'status': status, 'usage': {'prompt_tokens': prompt_tokens::double}} as response from 'clean.csv'""")
    report = run(content)
    assert (report.found, [request["line"] for request in report.requests], report.doubts) == (EXPOSED, [3, 2], set())
    Path("file[0]").write_bytes(parquet("select 5 as prompt_tokens"))  # as a pattern, that name would mean file0
    assert exposure.main(["file[0]", "--pool", POOL]) == 0
    with pytest.raises(BadInput, match="cannot be read as Parquet"):
        run(content[:-20])


def test_a_requests_line_is_the_one_that_an_editor_shows(run):
    text = f'Title\n\n{HEADER}a,2026-09-01,5,200,"two\n\nlines"\n{chr(10) * 20_000}b,2026-09-01,900000,200,\n'
    assert [request["line"] for request in run(text).requests] == [20_007]


@pytest.mark.parametrize("name", ["thousands", *map(full, ["clean", "nested JSON", "cached tokens apart"])])
def test_rows_beyond_the_sample_are_judged_alike(run, name):
    lines = SAVED[name].splitlines(True)
    report = run("".join([*lines[:-5], *[lines[-5]] * 4500, *lines[-4:], lines[-5].replace("08-27", "10-01")]))
    assert (report.found, report.doubts) == (EXPOSED, set())
    assert report.rows["file"]["detail"].startswith("4,505 requests from 2026-08-27T10:00:00Z to 2026-10-01T10:00:00Z.")


def test_the_limit_follows_the_release(run):
    assert run(CLEAN, flags="--release 1.0.1", pool="681,280").ids == ["late"]


@pytest.mark.parametrize(
    ("flags", "ids", "code"),
    [
        full("--since 2026-08-27 --until 2026-09-09", ["edge", "late"], 1),
        ("--since 2026-09-01T10:00:01Z", ["late"], 1),
        full("--until 2026-09-01T10:00:00Z", ["edge"], 1),
        ("--until 2026-09-09 --timezone Europe/Berlin", ["edge"], 1),
        full("--since 2026-09-02 --until 2026-09-03", [], 0),
        full("--since 2026-10-01", [], 3),
    ],
)
def test_the_period(run, flags, ids, code):
    report = run(CLEAN, flags=flags)
    assert (report.ids, report.code) == (ids, code)


@pytest.fixture(scope="module")
def db():
    with database.connect([]) as db:
        db.run(cells.MACROS)
        times.configure(db, None, None)
        yield db


def read_times(db, texts):
    query = f"select stamp, by_month, by_day from ({times.read('select unnest($texts) as stamp')})"
    return {text: readings for text, *readings in db.rows(query, texts=texts)}


def test_spellings_of_a_time(db):
    texts = [
        *("2026-08-27T10:00:00.000000123Z", "2026-08-27 12:00:00+02:00", "2026/8/27 10:00", "20260827100000"),
        *("1787824800", "1787824800000", "1787824800000000000", "1,787,824,800", "46261.4166666667"),
        *("27.08.2026 10:00", "8/27/2026 10:00:00\u202fAM", "27-Aug-26 10:00", "[27/Aug/2026:03:00:00 -0700]"),
        *("Aug 27, 2026 @ 10:00:00.000", "Thu Aug 27 2026 12:00:00 GMT+0200 (Central European Summer Time)"),
        *("Thu, 27 Aug 2026 03:00:00 PDT", "2026-08-27 10:00:00 +0000 UTC", "2026\u5e748\u670827\u65e5 10:00"),
        *("20260827T100000Z", "Thu Aug 27 10:00:00 UTC 2026", "August 27th, 2026 3:30 pm +05:30", " 1787824800 "),
        *("2026-08-27 12:00:00 +02", "2026-08-27T12:00+02:00[Europe/Berlin]", "27-08-2026 12:00 AM -10:00"),
    ]
    assert read_times(db, texts) == dict.fromkeys(texts, pytest.approx([1787824800] * 2, abs=0.001, rel=0))


def test_what_is_no_time(db):
    texts = ["", None, "12", "10:00:00", "27 Aug", "1.78782E+09", "2026-08-27 10:00 IST", "31/31/2026", "26-08-27"]
    texts += ["2026-08-27 25:00", "2026-08-27 10:61", "0", "9" * 99, "1.0000000000e999"]
    assert read_times(db, texts) == {text: [None, None] for text in texts}


def test_any_cell_gives_a_value_and_no_error(db):
    pieces = [*"0123456789 /.-:,+TZe'", "Aug", "PM", "2026", "27", "10:00", "000", "\0", "\u0663", "\n", "tokens"]
    draw = random.Random(1)
    texts = ["".join(draw.choices(pieces, k=draw.randrange(12))) for _ in range(5000)]
    assert all(time is None or 3e8 < time < 1e10 for both in read_times(db, texts).values() for time in both)
    query = "select count_of(cell), outcome_of(cell, 0) from (select unnest($texts) as cell)"
    for count, outcome in db.rows(query, texts=texts):
        assert (-1 <= (count or 0) <= 10**12, outcome in ("answered", "refused", "unknown")) == (True, True)


def test_spellings_of_a_count(db):
    draw = random.Random(1)
    numbers = [draw.randrange(10 ** draw.randrange(1, 11)) for _ in range(300)]
    counts = {f"{number:,}".replace(",", mark): number for number in numbers for mark in [*",. '\xa0\u2019_", ""]}
    counts |= dict.fromkeys(["900.000,00", "9,00,000", "9E+05", "900000.000", '="900000"', "900,000 tokens"], 900_000)
    counts |= dict.fromkeys(["", " ", "-", "N/A", "\\N", "nan"]) | dict.fromkeys(
        ["-5", "9.5", "1,2", "9k", "9" * 30], -1
    )
    assert dict(db.rows("select cell, count_of(cell) from (select unnest($cells) as cell)", cells=[*counts])) == counts


def test_duckdb_reaches_no_other_file_and_no_extension(db, tmp_path):
    (tmp_path / "other.csv").write_text("a\n1\n")
    for statement in (f"from '{tmp_path}/other.csv'", f"copy (select 1) to '{tmp_path}/new.csv'", "load httpfs"):
        with pytest.raises(duckdb.PermissionException):
            db.run(statement)


def test_without_duckdb_it_says_how_to_install_it(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "duckdb", None)
    with pytest.raises(BadInput, match=r"pip install 'sglang-guard\[exposure\]'"):
        run(CLEAN)


def test_a_date_that_reads_two_ways(run):
    text = HEADER + "a,01/09/2026 10:00,900000,200,\n"
    with pytest.raises(BadInput, match="line 2: 01/09/2026 10:00 may have the day or the month first"):
        run(text)
    assert run(text, flags="--date-order mdy --timezone UTC+2").found == [("a", "2026-01-09T08:00:00Z", 900000)]
    last_row_decides = text + "b,02/09/2026,5,200,\n" * 4201 + "c,13/09/2026,5,200,\n"
    assert run(last_row_decides).found == [("a", "2026-09-01T10:00:00Z", 900000)]


def test_outcomes(run):
    outcomes = {
        "200 OK,": "answered",
        "499,": "cut short",
        "502,12": "cut short",
        ",": "unknown",
        "secret,3": "answered",
    }
    rows = "".join(f"900000,{cells}\n" for cells in [*outcomes, "499,0", "502,"])
    report = run(f"input_tokens,status,output_tokens\n{rows}")
    assert [request["outcome"] for request in report.requests] == list(outcomes.values())
    assert report.rows["exposure"]["data"]["refused"] == 2


def test_a_row_that_cannot_be_judged_is_counted(run):
    cells = ["a secret,200,", "-5,200,", "900.5,200,", "900,000,200,secret", "90", ",200,", "0,200,"]
    cells += ['5,200,"open', "900000,200,x", '5,200,"secret"']
    good = "z,2026-09-01,5,200,\n"
    report = run(HEADER + good * 9998 + "".join(f"a,2026-09-01,{row}\n" for row in cells) + good * 20)
    assert (report.code, report.details) == (3, [
        "3 rows (lines 10007, 10008, 10009): a stray quote or control character.",
        "1 row (line 10004): fewer cells than the header has.",
        "1 row (line 10003): more cells than the header has.",
        "3 rows (lines 10000, 10001, 10002): the token count is not a whole number.",
        "2 rows (lines 10005, 10006): no token count and no refusal.",
    ])  # fmt: skip


def test_damaged_json_lines(run):
    bad = ['{"id": "secret', "[" * 5000, "x" * 30_000, '{"response": {"usage": {"prompt_tokens": true}}}']
    odd = '{"id": 123456789012345678901234567890, "prompt_tokens": 9e5, "cost": NaN}'
    report = run(as_lines(nested) + "\n".join([*bad, odd, '{"id": "\\ud800", "prompt_tokens": "900,000"}']))
    assert report.ids == ["edge", "late", "123456789012345678901234567890", "\\ud800"]
    assert report.doubts == {"unreadable"}


def test_an_id_cannot_pass_for_a_comment_a_total_or_a_header(run):
    names = ["#1", "Total", "prompt_tokens"]
    rows = "".join(f"{name},2026-09-01,900000,200,\n" for name in names)
    report = run(f"{HEADER}# a comment, with a comma\n{rows.replace('900000', '900.000', 1)}")
    assert (report.ids, report.doubts, report.rows["counts"]["data"]["first_lines"]) == (names, set(), [3])


@pytest.mark.parametrize(
    "content", ["", HEADER, gzip.compress((HEADER + "z,2026-09-01,5,200,\n" * 9000).encode())[:-6]], ids=range(3)
)
def test_nothing_or_half_of_it_is_no_pass(run, content):
    assert run(content).code == 3


def test_columns_by_flag(run):
    flags = "--id-column a --time-column B --tokens-column size.in --status-column d"
    assert run(CLEAN.replace(HEADER, "a,b,size.in,d,prompt_tokens\n"), flags=flags).found == EXPOSED
    lines = as_lines(lambda a, b, c, d, _: {"a": a, "b": b, "size": {"in": c}, "d": d})
    assert run(lines, flags=flags).found == EXPOSED


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("a secret,1\n", "", "name it with --tokens-column"),
        ('{"a": "secret"}\n', "", "name it with --tokens-column"),
        ('{"prompt_tokens": 5,}\n', "", "the JSON on line 1 is cut or damaged"),
        (CLEAN, "--id-column nope", "no column or field is named 'nope'"),
        ("id,prompt_tokens\na,1\n", "--since 2026-01-01", "name it with --time-column"),
        ("prompt_tokens,prompt_tokens\n1,900000\n", "", "choose with --tokens-column"),
        ('{"prompt_tokens": 900000, "id": ' + "[" * 1010 + "]" * 1010 + "}", "", "limit of 200 levels"),
        (",".join(f"a{n}.prompt_tokens" for n in range(101)), "", "limit of 100 columns"),
        (b"PK\3\4", "", "save it as CSV"),
        (CLEAN, "--pool 1e", "not a whole number"),
        (CLEAN, "--since soon", "is not a time"),
        (CLEAN, "--since 01/02/2026", "day or the month first"),
        (CLEAN, "--since 2026-02-01 --until 2026-01-01", "--since is after --until"),
        (CLEAN, "--timezone Mars", "unknown time zone"),
        (CLEAN, "--release new", "not a version"),
        (CLEAN, "--csv file0", "is not overwritten"),
        (CLEAN, "--csv no/such.csv", "folder is missing"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input(run, content, flags, message):
    with pytest.raises(BadInput, match=message) as error:
        run(content, flags=flags)
    assert "secret" not in str(error.value)


def test_ids_stay_text(run, capsys):
    cells = {
        **{name: f"'{name}" for name in ("=1+1", "+a", "-a", "@a", "007", "12e345", "2026-09-01", "MAR1", "true")},
        "a;=1": r"a\x3b=1",
        "a\x1b[2J\nb\u202e": r"a\x1b[2J\nb\u202e",
        "6f0c-77": "6f0c-77",
        "a'); drop table rows -- $limit": r"a')\x3b drop table rows -- $limit",
    }
    text = "".join(json.dumps({"id": name, "prompt_tokens": 900000}) + "\n" for name in cells)
    assert run(text, flags="--csv out.csv").ids == list(cells)
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        assert [row["id"] for row in csv.DictReader(file)] == list(cells.values())
    exposure.main(["file0", "--pool", POOL])
    assert all(line.isprintable() for line in capsys.readouterr().out.split("\n"))


INCIDENT = [f"{form}-{case}" for form in ("text", "json") for case in ("0-506", "0-700", "2-506", "3-506")]


def test_decodes_log_as_text_and_json_at_each_level(run):
    report = run(fixture("0.5.19-decode"), pool="512")
    assert (report.ids, report.doubts) == (INCIDENT, set())
    assert report.found[1] == ("text-0-700", "2026-12-25T16:34:23Z", 700)


@pytest.mark.full
@pytest.mark.parametrize(
    "wrap",
    [
        lambda line: f"[pod/decode-0/sglang] 2026-12-25T10:00:00.1Z \x1b[0m{line}\n",
        lambda line: json.dumps({"log": f"{line}\n", "stream": "stdout", "time": "t"}) + "\n",
        lambda line: f"t stdout P {line[:900]}\nt stderr F noise\nt stdout F {line[900:]}\n",
    ],
    ids=["kubectl", "docker", "containerd"],
)
def test_a_collectors_wrapping(run, wrap):
    assert run("".join(map(wrap, fixture("0.5.19-decode").split("\n"))), pool="512").ids == INCIDENT


@pytest.mark.parametrize("source", [full({}), {"labels": {"pod": "decode-0"}}], ids=["no source", "a pod"])
@pytest.mark.parametrize("form", [full("text"), "json"])
@pytest.mark.parametrize(
    "damage",
    [
        full(lambda line: line[:-1] + ",}"),
        full(lambda line: line[:60]),
        full(lambda line: line[:-200]),
        lambda line: line[200:],
    ],
    ids=["a last comma", "only its start", "without its end", "without its start"],
)
def test_a_damaged_envelope_is_no_pass(run, source, form, damage):
    short, long = (json.dumps({**source, "line": lines_of(f"{form}-0-{size}")[1].strip()}) for size in (20, 700))
    assert run(f"{short}\n", pool="512").code == 0
    assert run(f"{short}\n{damage(long)}\n", pool="512").code in (1, 3)


def test_the_exporters_file_also_when_saved_again(run):
    text = fixture("0.5.19-decode-metrics")
    again = "".join(json.dumps(json.loads(line), sort_keys=True) + "\n" for line in text.splitlines())
    assert run(text, pool="512").ids == run(again, pool="512").ids == INCIDENT[:2]


def test_prefills_request_log_alone_is_no_pass(run):
    prefill = "".join(line + "\n" for line in fixture("0.5.19-prefill").split("\n") if "Input length" not in line[:50])
    alone = run(prefill, pool="512")
    assert (alone.code, alone.ids, {request["outcome"] for request in alone.requests}) == (3, INCIDENT, {"placeholder"})
    assert run("\n".join(line for line in prefill.split("\n") if "-20" in line[:120]), pool="512").doubts == {"prefill"}
    both = run(prefill, fixture("0.5.19-decode"), pool="512")
    assert (both.ids, both.doubts) == (INCIDENT, set())


def test_a_request_is_listed_once_however_many_of_sglangs_lines_tell_of_it(run):
    prefill, decode = fixture("0.5.19-prefill"), fixture("0.5.19-decode")
    alone, both = run(prefill, pool="512"), run(prefill, decode.replace("text-", "other-"), pool="512")
    assert (alone.code, alone.ids, alone.found[1][2]) == (1, INCIDENT, 700)
    assert ([request["file"] for request in both.requests], both.doubts) == (["file1"] * len(INCIDENT), set())


def test_what_the_guard_refused_is_not_listed(run):
    report = run(fixture("1.0.1-decode"), pool="512")
    assert (report.code, report.rows["exposure"]["data"]["refused"]) == (0, 2)


def lines_of(name):
    return [line + "\n" for line in fixture("0.5.19-decode").split("\n") if name in line]


@pytest.mark.parametrize("name", ["text-0-20", full("json-0-20")])
def test_a_stream_that_never_finished(run, name):
    began, ended = (
        line.replace("stream=False", "stream=True").replace('"stream": false', '"stream": true')
        for line in lines_of(name)
    )
    assert run(began + lines_of(name)[1], pool="512").doubts == {"unfinished"}
    assert run(ended, began + began + ended, pool="512").code == 0


def test_a_record_cut_at_either_end_is_counted(run):
    lines = [lines_of(name)[1] for name in ("text-0-700", "json-0-700")]
    pieces = [piece.strip() + "\n" for line in lines for piece in (line[:500], line[:-200], line[500:])]
    assert run(lines_of("text-0-20")[1] + "".join(pieces), pool="512").rows["unreadable"]["data"]["rows"] == 6


@given(
    st.lists(
        st.sampled_from(
            [
                "'meta_info': {'id': 'x', 'finish_reason': ",
                "{'type': 'abort'",
                "}",
                "'",
                '"',
                "\\",
                ", 'prompt_tokens': 1,",
                ", 'completion_tokens': 0",
            ]
        ),
        max_size=8,
    ).map("".join),
    st.data(),
)
def test_a_clients_id_or_stop_string_cannot_hide_its_request(name, data):
    stop = data.draw(st.sampled_from([name, "'", '"']))
    meta = {
        "id": name,
        "finish_reason": {"type": "stop", "matched": stop},
        "prompt_tokens": 700,
        "completion_tokens": 2,
    }
    line = (
        f"[2026-09-01 10:00:00] Finish: obj=GenerateReqInput(rid={name!r}), out={ {'text': name, 'meta_info': meta} }"
    )
    read = engine_logs.meta_info(line)
    assert (read["prompt_tokens"], read["completion_tokens"]) == ("700", "2")
