"""`make bench`: the guard's own time, the speed of its kernels, and the cost end to end. It needs an idle machine."""

from __future__ import annotations

import argparse
import json
import subprocess
from collections.abc import Callable

from sglang_guard.policy.releases import TESTED
from tests.lab import home
from tests.lab.measure import end_to_end, figures


def own_time(release: str) -> str:
    command = [str(home.PYTHON), "-m", "tests.lab.measure.own_time"]
    output = subprocess.run(command, env=home.environment(release), check=True, stdout=subprocess.PIPE).stdout
    timings = json.loads(output.splitlines()[-1])
    rows = [[name, *(f"{value:.1f}" for value in values)] for name, values in timings.items()]
    return figures.table(["The guard's own time per request, µs", "1,000 tokens", "1,048,576 tokens"], rows)


def kv_speeds() -> str:
    command = [str(home.PYTHON), "-m", "sglang_guard.kv.bench"]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", choices=TESTED, default=TESTED[-1])
    parser.add_argument("--router", choices=("sglang-router", "smg"), default="sglang-router")
    parser.add_argument("--model", choices=("llama", "smollm"), default="llama", help="for the cost end to end")
    parser.add_argument("--rounds", type=int, default=400, help="each takes about 10 s")
    parser.add_argument("--only", nargs="+", choices=("own-time", "kv", "end-to-end"))
    args = parser.parse_args()
    if args.rounds < 5:
        parser.error("an interval needs --rounds of at least 5")
    parts: dict[str, Callable[[], str]] = {
        "own-time": lambda: f"SGLang {args.release}; {figures.machine()}.\n\n{own_time(args.release)}",
        "kv": kv_speeds,
        "end-to-end": lambda: end_to_end.report(args.release, args.router, args.rounds, args.model),
    }
    for name in args.only or parts:
        is_real = name == "end-to-end" and args.model == "smollm"
        figures.publish(f"{name}-smollm" if is_real else name, parts[name]())


if __name__ == "__main__":
    main()
