"""A gigabyte of each kind of input. `make full ARGS="-k gigabyte -s"` prints the figures."""

import gzip
import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.unit.test_exposure import fixture

GIGABYTE = 10**9
# The peak of this process alone: ru_maxrss would include what it had before exec.
MEASURED = """
import atexit, sys
from sglang_guard import cli
atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0], file=sys.stderr))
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


KINDS = {
    "CSV": lambda: _table(",", "2026-08-27T10:00:00Z"),
    "TSV with local spellings": lambda: _table("\t", "27.08.2026 10:00:00", "."),
    "gzipped CSV with quotes": lambda: _table(",", '"2026-08-27T10:00:00Z"'),
    "JSON Lines": _json_lines,
    "SGLang's text log": lambda: _engine("0.5.19-decode", "text-0"),
    "SGLang's JSON log": lambda: _engine("0.5.19-decode", "json-0"),
    "SGLang's metrics file": lambda: _engine("0.5.19-decode-metrics", "text-0"),
}


@pytest.mark.full
@pytest.mark.parametrize("kind", KINDS)
def test_a_gigabyte_takes_under_a_minute_and_200_mb(kind, tmp_path):
    header, block, exposed = KINDS[kind]()
    blocks, pack = GIGABYTE // len(block) + 1, gzip.compress if "gzip" in kind else bytes
    path, packed = tmp_path / "input", pack(block.encode())
    with path.open("wb") as file:
        file.writelines([pack(header.encode()), *[packed] * blocks])
    command = [
        sys.executable,
        "-c",
        MEASURED,
        "exposure",
        path,
        "--json",
        "--pool",
        "512" if "SGLang" in kind else "681280",
    ]
    began = time.monotonic()
    try:
        done = subprocess.run(command, capture_output=True, cwd=Path(__file__).parents[2])
    finally:
        path.unlink()
    seconds, megabytes = time.monotonic() - began, int(done.stderr) / 1000
    print(f"\n{kind}: {seconds:.0f} s, {megabytes:.0f} MB, {blocks * block.count(chr(10)):,} lines")
    assert len(json.loads(done.stdout)["requests"]) == exposed * blocks
    assert (seconds < 60, megabytes < 200) == (True, True)
