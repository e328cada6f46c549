"""Input past each limit, and a gigabyte of each kind of input. `make full ARGS="-k gigabyte -s"` prints the figures."""

import gzip
import json
import resource
import subprocess
import sys
import time
from pathlib import Path

import duckdb
import pytest

from tests.unit.test_exposure import fixture, full

GIGABYTE = 10**9
# The peak of this process alone: ru_maxrss would include what it had before exec.
MEASURED = """
import atexit, sys, time
from sglang_guard import cli
peak = lambda: open("/proc/self/status").read().split("VmHWM:")[1].split()[0]
atexit.register(lambda: print(time.process_time(), peak(), file=sys.stderr))
cli.main()
"""


def _gateway(row):
    """10,000 requests, of which 10 are exposed and 100 were refused without a count."""
    tokens = [None if at % 100 == 1 else (200_000 if at % 1000 else 700_000) + at * 40 for at in range(10_000)]
    return "".join(row(f"{at:032x}", size, 200 if size else 429) for at, size in enumerate(tokens)), 10


def _table(delimiter, time, grouping=""):
    def row(name, tokens, status):
        size = f"{tokens:,}".replace(",", grouping) if tokens else ""
        return delimiter.join([name, time, "made-up-model", size, "250" if tokens else "", str(status)]) + "\n"

    return delimiter.join(["id", "time", "model", "prompt_tokens", "completion_tokens", "status"]) + "\n", *_gateway(
        row
    )


def _json_lines():
    def row(name, tokens, status):
        usage = tokens and {"prompt_tokens": tokens, "completion_tokens": 250}
        return (
            json.dumps({"id": name, "created": 1787824800, "model": "made-up", "usage": usage, "status": status}) + "\n"
        )

    return "", *_gateway(row)


def _engine(name, case):
    lines = fixture(name).split("\n")
    short, long = ("".join(f"{line}\n" for line in lines if f"{case}-{size}" in line) for size in (20, 700))
    return "", short * 999 + long, 1


def _default_log():
    stamp = "[pod/prefill-0/sglang] [2026-08-27 10:00:00 TP0] "
    batch = "Prefill batch, #new-seq: 1, #new-token: 8192, #cached-token: 0, token usage: 0.10, #running-req: 0, "
    batch += "#queue-req: 0, #bootstrap-req: 0, #inflight-req: 1, cuda graph: False, input throughput (token/s): 9000.0"
    served = 'INFO:     10.0.0.9:5100 - "POST /v1/chat/completions HTTP/1.1" 200 OK'
    rejected = "Input length (700 tokens) exceeds the maximum allowed length (506 tokens)., self.rid='long'"
    return "", f"{stamp}{batch}\n{stamp}{served}\n" * 999 + f"{stamp}{rejected}\n", 1


def _in_docker():
    header, block, exposed = _json_lines()
    wrapped = ({"log": line, "stream": "stdout", "time": "2026-08-27T10:00:00.1Z"} for line in block.splitlines(True))
    return header, "".join(json.dumps(record) + "\n" for record in wrapped), exposed


def _measure(path, pool, **options):
    """The finished command, its CPU time in seconds, and its peak memory in MB."""
    command = [sys.executable, "-c", MEASURED, "exposure", path, "--json", "--pool", pool]
    try:
        done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2], **options)
    finally:
        path.unlink()
    seconds, kilobytes = map(float, done.stderr.split()[-2:])
    return done, seconds, kilobytes / 1000


PAST_A_LIMIT = {
    "a JSON line of 30 MB": (lambda: '{"prompt_tokens": 5, "a": [' + "{}," * 10**7 + "{}]}", "3,000,000 values"),
    "a row of 40 million cells": (lambda: "id,prompt_tokens\n" + ("," * 10**6 + '"\n"') * 40, "3,000,000 cells"),
    "an unclosed quote": (lambda: 'id,prompt_tokens\n"' + ("x" * 999 + "\n") * 20_000, "characters in a cell"),
    "a line of 40 MB": (lambda: "x" * 40 * 10**6, "33,554,432 characters"),
    "many fields": (lambda: json.dumps(dict.fromkeys(range(500_000))), "50,000 fields"),
    "deep nesting": (lambda: '{"id": ' + "[" * 10**6 + "]" * 10**6 + "}", "200 levels"),
}


@pytest.mark.parametrize("case", [case if case == "an unclosed quote" else full(case) for case in PAST_A_LIMIT])
def test_input_past_a_limit_ends_quickly_under_caps(case, tmp_path):
    def caps():
        resource.setrlimit(resource.RLIMIT_AS, (GIGABYTE, GIGABYTE))
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))

    content, limit = PAST_A_LIMIT[case]
    (path := tmp_path / "input").write_text(content())
    done, _, megabytes = _measure(path, "512", preexec_fn=caps)
    assert (done.returncode, limit in done.stderr, megabytes < 300) == (2, True, True), (done.stderr, megabytes)


KINDS = {
    "CSV": lambda: _table(",", "2026-08-27T10:00:00Z"),
    "TSV with local spellings": lambda: _table("\t", "27.08.2026 10:00:00", "."),
    "gzipped CSV with quotes": lambda: _table(",", '"2026-08-27T10:00:00Z"'),
    "JSON Lines": _json_lines,
    "JSON Lines in Docker's log": _in_docker,
    "SGLang's default log": _default_log,
    "SGLang's text log": lambda: _engine("0.5.19-decode", "text-0"),
    "SGLang's JSON log": lambda: _engine("0.5.19-decode", "json-0"),
    "SGLang's metrics file": lambda: _engine("0.5.19-decode-metrics", "text-0"),
}


def _write_parquet(path):
    """Ids are hashes, so that it does not compress to nothing."""
    rows = 25_000_000
    duckdb.sql(f"""select md5(range::varchar) as id, timestamp '2026-08-27' + to_milliseconds(range * 40) as time,
        {{'prompt_tokens': if(range % 1000 = 0, 700000, 200000) + hash(range) % 400000, 'completion_tokens': 250}}
        as usage, 200 as status from range({rows})""").write_parquet(str(path))
    return rows // 1000


def _write_text(path, kind):
    header, block, exposed = KINDS[kind]()
    blocks, pack = GIGABYTE // len(block) + 1, gzip.compress if "gzip" in kind else bytes
    with path.open("wb") as file:
        file.writelines([pack(header.encode()), *[pack(block.encode())] * blocks])
    return exposed * blocks


@pytest.mark.full
@pytest.mark.parametrize("kind", [*KINDS, "Parquet"])
def test_a_gigabyte_takes_under_a_minute_and_400_mb(kind, tmp_path):
    path = tmp_path / "input"
    exposed = _write_parquet(path) if kind == "Parquet" else _write_text(path, kind)
    size, began = path.stat().st_size, time.monotonic()
    done, seconds, megabytes = _measure(path, "512" if "SGLang" in kind else "681280")
    wall = time.monotonic() - began
    print(f"\n{kind}, {size:,} bytes: {seconds:.0f} s of CPU time in {wall:.0f} s, {megabytes:.0f} MB")
    assert len(json.loads(done.stdout)["requests"]) == exposed
    assert (seconds < 60, megabytes < 400) == (True, True)
