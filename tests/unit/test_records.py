"""The reader of log records, on made-up lines in the formats of real collectors."""

import csv
import gzip
import io
import json
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sglang_guard.inspect import files, records
from sglang_guard.inspect.files import TextFile
from sglang_guard.inspect.findings import BadInput
from sglang_guard.inspect.records import Log, Source, oldest_first

# Two pods write at once. The first two lines of each have the same time.
WRITTEN = [
    (pod, f"2026-09-01T10:00:0{second}Z", f'[2026-09-01 10:00:0{second} TP0] {pod} says "{word}", twice')
    for second, word in [(1, "one"), (1, "two"), (5, "three")]
    for pod in ("alpha", "beta")
]


def read(text, **more):
    numbered = [line for line in enumerate(text.split("\n"), 1) if line[1].strip()]
    return Log(TextFile("made-up.log"), numbered, **more)


def prefixed(template):
    return lambda rows: "".join(template.format(pod=pod, time=time) + f"{line}\n" for pod, time, line in rows)


def lines(shape):
    return lambda rows: "".join(json.dumps(shape(*row)) + "\n" for row in rows)


def document(page, shape, indent=None):
    return lambda rows: json.dumps(page([shape(*row) for row in rows]), indent=indent)


def table(rows):
    text = io.StringIO()
    csv.writer(text).writerows([("@logStream", "@timestamp", "@message"), *rows])
    return text.getvalue()


def fluent_bit(pod, time, line):
    return {"time": time, "stream": "stderr", "log": line, "kubernetes": {"pod_name": pod, "container_name": "sglang"}}


def google(pod, time, line):
    return {"textPayload": line, "resource": {"labels": {"pod_name": pod}}, "timestamp": time}


def telemetry(pod, _, line):
    resource = {"attributes": [{"key": "k8s.pod.name", "value": {"stringValue": pod}}]}
    return {"resource": resource, "scopeLogs": [{"logRecords": [{"body": {"stringValue": line}}]}]}


COLLECTORS = {
    "kubectl": prefixed("[pod/{pod}/sglang] {time} "),
    "Compose": prefixed("\x1b[36m{pod}-1  | \x1b[0m"),
    "journald": prefixed("Sep 01 10:00:00 {pod} python[71]: "),
    "Ray": prefixed("\x1b[36m(Engine pid=71, ip={pod})\x1b[0m "),
    "stern": prefixed("{pod} sglang "),
    "aws logs tail": prefixed("{time} ecs/{pod} "),
    "logcli": prefixed('{time} {{pod="{pod}"}} '),
    "pasted from a page": lambda rows: prefixed("[pod/{pod}/sglang] ")(rows).replace(" ", "\xa0"),
    "Fluent Bit": lines(fluent_bit),
    "Vector": lines(lambda p, t, line: {"file": f"/{p}.log", "source_type": "file", "message": line, "timestamp": t}),
    "journald as JSON": lines(lambda p, _, line: {"_HOSTNAME": p, "MESSAGE": list(f"\x1b[1m{line}".encode())}),
    "Loki": lines(lambda p, t, line: {"labels": {"pod": p}, "line": line, "timestamp": t}),
    "Splunk": lines(lambda p, t, line: {"result": {"_raw": line, "_time": t, "host": p}}),
    "Azure": lines(lambda p, t, line: {"TimeGenerated": t, "PodName": p, "LogMessage": line}),
    "JSON in a string": lines(lambda *row: json.dumps(fluent_bit(*row))),
    "containerd in Fluent Bit": lines(lambda p, t, line: fluent_bit(p, t, f"{t} stderr F {line}")),
    "Google Cloud": document(list, google, indent=2),
    "a list on one line": document(list, google),
    "Loki's API": document(
        lambda items: {"status": "success", "data": {"result": items}},
        lambda p, t, line: {"stream": {"pod": p}, "values": [[f"178825680{t[-2]}000000000", line]]},
    ),
    "Fluent Bit in CloudWatch": document(
        lambda items: {"events": items}, lambda *row: {"message": json.dumps(fluent_bit(*row))}, indent=4
    ),
    "Logs Insights": document(
        lambda items: {"results": items},
        lambda p, _, line: [{"field": "@logStream", "value": p}, {"field": "@message", "value": line}],
    ),
    "Elasticsearch": document(
        lambda items: {"hits": {"hits": items}},
        lambda p, t, line: {"_source": {"@timestamp": t, "message": line, "kubernetes": {"pod": {"name": p}}}},
    ),
    "Datadog": document(lambda items: {"data": items}, lambda p, _, line: {"attributes": {"host": p, "message": line}}),
    "OpenTelemetry": document(lambda items: {"resourceLogs": items}, telemetry),
    "CSV": table,
}


@pytest.mark.parametrize("order", [1, -1], ids=["oldest first", "newest first"])
@pytest.mark.parametrize("collect", COLLECTORS.values(), ids=COLLECTORS)
def test_each_collector_gives_each_pods_lines_in_order(collect, order):
    log = read(collect(WRITTEN[::order]))
    found = oldest_first(log)
    for pod in ("alpha", "beta"):
        assert [record.text for record in found if pod in record.source] == [row[2] for row in WRITTEN if row[0] == pod]
    assert (len(log.sources), log.file.damage) == (2, "")


def test_every_source_is_kept():
    log = read(
        "[pod/router/smg] ready\n\n"
        "[pod/prefill-1/sglang] [2026-09-01 10:00:00] Prefill batch\n"
        "(Engine pid=7) [2026-09-01 10:00:00] pool=5\x1b[32m [repeated 3x across cluster] (Ray deduplicates logs.)\n"
        "Loading:  50%|##  | 1/2 [2026-09-01 10:00:00] glued to a progress bar\n"
        "2026-09-01T10:00:00.1Z  INFO engine.init: as Dynamo writes it\n"
    )
    folded = list(log)[2]
    assert (folded.text, folded.pid, folded.repeated) == ("[2026-09-01 10:00:00] pool=5", "7", 3)
    assert log.sources == {
        "pod/router/smg": Source(),
        "pod/prefill-1/sglang": Source(),
        "Engine": Source(3),
        "": Source(),
    }


def test_pieces_are_joined_source_by_source():
    pieces = [("a", "P", "1"), ("b", "P", "x"), ("a", "F", "2"), ("b", "F", "y"), ("a", "P", "cut")]
    text = lines(lambda pod, tag, piece: {"pod": pod, "logtag": tag, "log": piece})(pieces)
    assert [(record.source, record.text) for record in read(text)] == [("a", "12"), ("b", "xy"), ("a", "cut")]


def test_only_a_full_piece_of_dockers_continues():
    texts = ["short", "x" * 16384, "end\n", "two\nlines\n"]
    log = read("".join(json.dumps({"log": text, "stream": "stdout", "time": "t"}) + "\n" for text in texts))
    assert [record.text for record in log] == ["short", "x" * 16384 + "end", "two", "lines"]


def test_an_object_has_its_own_fields_and_its_envelopes():
    [record] = read(json.dumps({"pod": "a", "log": json.dumps({"usage": {"tokens": 5}})}))
    assert (record.source, record.fields) == ("a", {"pod": "a", "usage.tokens": 5})


def test_a_record_with_a_list_is_not_taken_for_a_page():
    text = json.dumps({"tokens": 5, "data": [{"index": 0}, {"index": 1}]})
    assert (len(list(read(text))), len(list(read(text, is_record=lambda names: "tokens" in names)))) == (2, 1)


def test_a_long_list_is_read_item_by_item_up_to_its_damage(monkeypatch):
    monkeypatch.setattr(files, "MAX_LINE", 1000)
    log = read(json.dumps([{"n": n} for n in range(500)], indent=1)[:-8])
    assert [(record.line, record.fields["n"]) for record in log] == [(2 + 3 * n, n) for n in range(499)]
    assert log.file.damage == "the JSON from line 1499 on is cut or damaged"


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("t stdout P x\n" * 2000, "1,000,000 characters"),
        ('{\n"a": "' + "x" * 2_000_000 + '",\n', "1,000,000 characters"),
        ('time,message\n1,"' + "x\n" * 600_000, "1,000,000 characters"),
        (json.dumps({"a": [0] * 2000}), "1,000 values"),
        (json.dumps(dict.fromkeys(range(200))), "100 fields"),
        ("[pod/a/b] " * 20, "16 wrappings"),
        ("".join(f"[pod/{n}/b] x\n" for n in range(20)), "10 sources"),
        ('{"a":' * 201 + "1" + "}" * 201, "200 levels"),
        ('{\n"a":' * 201 + "1" + "}" * 201, "200 levels"),
    ],
    ids=range(9),
)
def test_limits(monkeypatch, text, limit):
    monkeypatch.setattr(files, "MAX_LINE", 1_000_000)
    monkeypatch.setattr(files, "MAX_VALUES", 1000)
    for name, value in {"MAX_FIELDS": 100, "MAX_SOURCES": 10}.items():
        monkeypatch.setattr(records, name, value)
    with pytest.raises(BadInput, match=f"limit of {limit}"):
        list(read(text))


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_twenty_megabytes_of_line_ends_are_quick(tmp_path, line_end):
    blank = (line_end * (2**20 // len(line_end))).encode()
    (tmp_path / "log").write_bytes(gzip.compress(blank) * 20 + gzip.compress(b"last"))
    began = time.process_time()
    found = [(record.line, record.text) for record in Log(TextFile(str(tmp_path / "log")))]
    assert (found, time.process_time() - began < 2) == ([(20 * 2**20 // len(line_end) + 1, "last")], True)


KEYS = st.sampled_from(
    ["log", "MESSAGE", "data", "values", "time", "pod", "stream", "attributes", "key", "value", "_p"]
)
JSON = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4) | inner.map(json.dumps),
    max_leaves=8,
)


@given(JSON, st.sampled_from([None, 1]))
def test_any_json_gives_records_of_known_sources(value, indent):
    log = read(json.dumps(value, indent=indent))
    assert {record.source for record in oldest_first(log)} == log.sources.keys()
