"""`make tenant-bench`: what namespaces hide and what they cost, through sglang-router, beside stock in the same run.

Both clusters stay up, and the one not being measured is frozen, so only one ever runs.

For guessing, the guard has no flag. A victim sends 200 well-known tokens, a private field of 8 and 700 known tokens.
Two other tenants then send a right and a wrong guess, in random order, and each sample has a new field. For the order
of service, both guesses wait behind three other prompts. The tests are Mann-Whitney and binomial, two-sided. Compare
the guesses within one cluster: with 1,000 of each, a chance from 0.475 to 0.525 cannot be told from no signal.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import random
import secrets
import signal
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import requests
from scipy import stats

from sglang_guard.config import Settings
from sglang_guard.engine.hooks import run
from sglang_guard.engine.tenants import setup
from sglang_guard.engine.tenants.callers import Callers
from sglang_guard.policy.identity import end_user
from sglang_guard.policy.namespace import Claim
from sglang_guard.policy.releases import TESTED
from tests.lab.cluster.client import greedy, prompt
from tests.lab.cluster.processes import GUARD, STOCK, Cluster, Process
from tests.lab.measure import figures

# A worker that wakes from its freeze must not close a connection as idle just when the router uses it.
_PLAIN = {"GUARD_LAB_FAULTS": "", "SGLANG_TIMEOUT_KEEP_ALIVE": "3600"}
_TURN = 25  # samples before the other cluster takes over


class Answer(NamedTuple):
    seconds: float
    cached: int
    item: int  # of a batch, the one that this answers


class Fleet:
    """A prefill and a decode behind the router. It runs only inside a `with` block."""

    def __init__(self, processes: list[Process]) -> None:
        self._processes = processes
        self._session = requests.Session()
        self.__exit__()

    def __enter__(self) -> Fleet:
        for process in self._processes:
            process.signal(signal.SIGCONT)
        self.ask("waking", prompt(8))
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.signal(signal.SIGSTOP)

    def first_tokens(self, tenant: str, ids: Any) -> list[Answer]:
        """In the order in which they came."""
        headers, began = {"Authorization": f"Bearer {tenant}"}, time.perf_counter()
        url, body = f"{self._processes[-1].url}/generate", greedy(ids, 1, stream=True)
        with self._session.post(url, json=body, headers=headers, stream=True, timeout=300) as response:
            response.raise_for_status()
            lines = (line for line in response.iter_lines() if line.startswith(b"data: {"))
            events = [(time.perf_counter() - began, json.loads(line[5:])) for line in lines]
        return [Answer(waited, event["meta_info"]["cached_tokens"], event.get("index", 0)) for waited, event in events]

    def ask(self, tenant: str, ids: list[int]) -> Answer:
        return self.first_tokens(tenant, ids)[0]


@contextlib.contextmanager
def fleets(release: str, model: str, flags: str, public: list[int] | None = None) -> Iterator[list[Fleet]]:
    """Stock's and the guard's, which has no flag of its own unless there is a public prefix."""
    with tempfile.TemporaryDirectory() as folder, Cluster(release, model=model, env=_PLAIN) as cluster:
        Path(folder, "public.json").write_text(json.dumps(public))
        tenants = f"--guard-public-prefix {folder}/public.json" if public else ""
        both = []
        for launcher, more in [(STOCK, ""), (GUARD, tenants)]:
            workers = [cluster.worker(role, f"{flags} {more}", launcher=launcher) for role in ("prefill", "decode")]
            both.append(Fleet([*workers, cluster.router("sglang-router", *workers, flags="--disable-health-check")]))
        yield both


class Guessing:
    """A victim sends a well-known start, a private field and known text. Another tenant guesses the field."""

    START, FIELD, KNOWN = prompt(200, "public"), 8, prompt(700, "known")

    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        self.right: list[Answer] = []
        self.wrong: list[Answer] = []
        self.own: list[Answer] = []
        self.right_first: list[bool] = []

    def _with_field(self, *seed: object) -> list[int]:
        return self.START + prompt(self.FIELD, seed) + self.KNOWN

    def _guesses(self, *seed: object) -> list[tuple[bool, list[int]]]:
        """A right and a wrong guess at a field that the victim has just sent, in random order."""
        right = self._with_field("right", *seed)
        self.fleet.ask(f"victim-{seed[-1]}", right)
        return random.Random(str(seed)).sample([(True, right), (False, self._with_field("wrong", *seed))], 2)

    def by_time(self, sample: int) -> None:
        for is_right, ids in self._guesses("time", sample):
            (self.right if is_right else self.wrong).append(self.fleet.ask(f"guesser-{sample}-{is_right}", ids))
        if sample % 5 == 0:
            self.own.append(self.fleet.ask(f"victim-{sample}", self._with_field("right", "time", sample)))

    def by_order(self, sample: int) -> None:
        guesses = self._guesses("order", sample)
        backlog = [prompt(200, ("backlog", sample, i)) for i in range(3)]
        answers = self.fleet.first_tokens(f"guesser-{sample}", backlog + [ids for _, ids in guesses])
        first = next(answer.item for answer in answers if answer.item >= len(backlog))
        self.right_first.append(guesses[first - len(backlog)][0])

    def results(self) -> dict[str, str]:
        right, wrong = ([answer.seconds * 1e3 for answer in answers] for answers in (self.right, self.wrong))
        ranks = stats.mannwhitneyu(wrong, right)
        order = stats.binomtest(sum(self.right_first), len(self.right_first))
        return {
            "Tokens cached, right guess": _span([answer.cached for answer in self.right]),
            "Tokens cached, the victim's own repeat": _span([answer.cached for answer in self.own]),
            "Median time to first token, right and wrong guess, ms": (
                f"{statistics.median(right):.1f} and {statistics.median(wrong):.1f}"
            ),
            f"Chance that a right guess is the faster, {len(right)} of each": (
                f"{ranks.statistic / len(right) / len(wrong):.2f} (p = {ranks.pvalue:.2g})"
            ),
            "Right guess served first under lpm": f"{order.k} of {order.n} (p = {order.pvalue:.2g})",
        }


def _span(values: list[int]) -> str:
    return " to ".join(map(str, sorted({min(values), max(values)})))


def guessing(release: str, samples: int) -> str:
    flags = "--max-total-tokens 8192 --schedule-policy lpm --prefill-max-requests 1"
    with fleets(release, "llama", flags) as both:
        arms = [Guessing(fleet) for fleet in both]
        for start in range(0, samples, _TURN):
            for arm in arms:
                with arm.fleet:
                    for sample in range(start, min(samples, start + _TURN)):
                        arm.by_time(sample)
                        if sample % 5 < 2:
                            arm.by_order(sample)
            print(f"{len(arms[0].right)} of {samples} samples", flush=True)
    stock, guarded = (arm.results() for arm in arms)
    return figures.table(["", "Stock", "Guarded"], [[name, stock[name], guarded[name]] for name in stock])


def saving(release: str, rounds: int) -> str:
    """2,000 of 2,119 tokens are public, and each request is a new tenant's first.

    The last arm also saves the private tokens, so by token count a public prefix can keep 94.4% of its saving. The
    ranges put a few points of doubt on each share.
    """
    public, common = prompt(2000, "public"), prompt(119, "common")
    flags = "--context-length 2304 --max-total-tokens 8192"
    with fleets(release, "smollm", flags, public) as (stock, guarded):
        arms: dict[str, tuple[Fleet, Callable[[int], list[int]]]] = {
            "Full isolation": (guarded, lambda _: public[::-1] + common),
            "Public prefix": (guarded, lambda _: public + common),
            "No isolation, the tenant's own last 119 tokens": (stock, lambda turn: public + prompt(119, turn)),
            "No isolation, another tenant's whole prompt": (stock, lambda _: public + common),
        }
        for fleet in (stock, guarded):
            with fleet:
                fleet.ask("first", public + common)
        answers: dict[str, list[Answer]] = {name: [] for name in arms}
        for turn in range(rounds):
            for name, (fleet, ids) in random.Random(turn).sample(list(arms.items()), len(arms)):
                with fleet:
                    answers[name].append(fleet.ask(f"new-{turn}-{len(name)}", ids(turn)))
            print(
                f"round {turn + 1} of {rounds}:", *(f"{arm[-1].seconds:.2f} s" for arm in answers.values()), flush=True
            )
    medians = {name: statistics.median(answer.seconds for answer in arm) for name, arm in answers.items()}
    cold, shared = medians["Full isolation"], medians["Public prefix"]
    rows = []
    for name, arm in answers.items():
        times = [answer.seconds for answer in arm]
        kept = f"{(cold - shared) / (cold - medians[name]):.1%}" if name.startswith("No") else ""
        waited = f"{medians[name]:.2f} ({min(times):.2f} to {max(times):.2f})"
        rows.append([name, _span([answer.cached for answer in arm]), waited, kept])
    header = [
        "",
        "Tokens cached",
        f"First token, s: median of {rounds} (range)",
        "Its saving kept by the public prefix",
    ]
    return figures.table(header, rows)


def deriving() -> str:
    """With the default settings, for a request that has a key and an end user.

    A table of recent callers would be faster, but would keep their keys and names in memory after their requests.
    """
    run.start(run.Run(settings=Settings()))
    args: Any = SimpleNamespace(api_key=None, admin_api_key=None)
    callers, secret, stamps = Callers(args), setup.current().secret, setup.stamps()
    headers = [(b"accept", b"*/*")] * 6 + [(b"authorization", b"Bearer " + secrets.token_hex().encode())]

    def name() -> Claim:
        caller = callers.of(headers)
        assert isinstance(caller.tenant, bytes)
        return Claim(secret.namespace(caller.tenant + end_user({"user": "aster"})), 0, caller.tag)

    stamp = stamps.stamp(claim := name())
    steps: dict[str, Callable[[], object]] = {
        "From the headers and the body to a namespace and a tag": name,
        "Stamping them, in the front end": lambda: stamps.stamp(claim),
        "Checking the stamp, in the scheduler": lambda: stamps.read_stamp(stamp),
    }
    rows = [
        [label, f"{statistics.median(timeit.repeat(step, number=1000, repeat=51)) * 1e3:.1f}"]
        for label, step in steps.items()
    ]
    return figures.table(["", "µs, median"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", choices=TESTED, default=TESTED[-1])
    parser.add_argument("--only", choices=("guessing", "saving", "deriving"))
    parser.add_argument("--samples", type=int, default=1000, help="of each guess, on each cluster")
    parser.add_argument("--rounds", type=int, default=7, help="of the saving")
    args = parser.parse_args()
    if min(args.samples, args.rounds) < 1:
        parser.error("--samples and --rounds must be at least 1")
    parts: dict[str, Callable[[], str]] = {
        "guessing": lambda: guessing(args.release, args.samples),
        "saving": lambda: saving(args.release, args.rounds),
        "deriving": deriving,
    }
    for name, measure in parts.items():
        if args.only in (None, name):
            where = figures.machine() if name == "deriving" else f"SGLang {args.release}; {figures.machine()}"
            figures.publish(name, f"{measure()}\n\n{where}.")


if __name__ == "__main__":
    main()
