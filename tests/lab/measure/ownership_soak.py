"""The ownership soak. In each shape, honest traffic must raise no alarm, and seeded slips must give no wrong answer."""

from __future__ import annotations

import random
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from tests.lab.cluster.client import Body, Pair, Reply, greedy, metric, prompt, together
from tests.lab.cluster.processes import Cluster, Worker
from tests.lab.cluster.shapes import SHAPES
from tests.lab.faults import slips
from tests.lab.faults.local_copies import Server, ask
from tests.lab.faults.slip_traffic import Slips
from tests.lab.measure import figures

# Speculation's attention and Mamba's convolution are interpreted on a CPU, so those shapes have only their tests.
NAMES = [name for name, shape in SHAPES.items() if not shape.is_slow and shape.model != "mamba"]
_SLIPS, _AFTER_EACH_SLIP = 6, 24
_AT_ONCE = 12


def _bodies(dice: random.Random) -> list[Body]:
    """Prompts of three tenants that share stems. Together they are several times the pool."""
    stems = [prompt(length, "stem") for length in (65, 96, 130)]
    bodies = []
    for i in range(120):
        ids = dice.choice([*stems, []]) + prompt(dice.randint(1, 70), i)
        new_tokens = 12 if dice.random() < 0.1 else dice.randint(1, 3)
        bodies.append(greedy(ids, new_tokens, cache_salt=dice.choice(["aster", "birch", "cedar"]), stream=i % 3 == 0))
    return bodies


def _findings(worker: Worker) -> float:
    return sum(
        metric(worker.url, f"sglang_guard_{name}_total", reason="ownership") for name in ("rejections", "recomputed")
    )


def _send(server: Server, bodies: Sequence[Body], right: dict[int, list[int]]) -> Counter[str]:
    def judge(body: Body, reply: Reply) -> str:
        tokens = (reply.json().get("output_ids") or []) if reply.status == 200 else []
        expected = right.setdefault(id(body), tokens)
        return "wrong" if tokens != expected[: len(tokens)] else "right" if reply.verdict == 200 else "refused"

    return Counter(together(lambda body: judge(body, ask(server, body, 60)), bodies, _AT_ONCE))


def run(name: str, requests: int, seed: int) -> tuple[list[object], list[str]]:
    shape, dice = SHAPES[name], random.Random(f"{seed}/{name}")
    with tempfile.TemporaryDirectory() as folder, Cluster(shape.release) as cluster:
        switch, bodies, right = Slips(Path(folder)), _bodies(dice), dict[int, list[int]]()
        server, worker = shape.start(cluster, Path(folder), switch.env)
        cluster.wait()
        honest = _send(server, dice.choices(bodies, k=requests), right)
        alarms = sum(map(_findings, [server.prefill, server.decode] if isinstance(server, Pair) else [worker]))
        steps = metric(worker.url, "sglang_guard_ownership_steps_total")
        known, faulty = [body for body in bodies if id(body) in right], Counter[str]()
        for slip in dice.choices(shape.slips, k=_SLIPS):
            switch.arm(slip)
            faulty += _send(server, dice.choices(known, k=_AFTER_EACH_SLIP), right)
        struck = len({line for line in worker.log().splitlines() if slips.STRUCK in line})
        row = [name, honest.total(), int(alarms), struck, int(_findings(worker)), faulty["refused"], faulty["wrong"]]
    found = {
        "honest requests failed": honest["right"] < honest.total(),
        "false alarms": alarms > 0,
        "the ledger checked nothing": steps == 0,
        "wrong answers": faulty["wrong"] > 0,
    }
    print(time.strftime("%X"), row, honest, flush=True)
    return row, [f"{name}: {fault}" for fault, holds in found.items() if holds]


def soak(names: Sequence[str], requests: int, seed: int) -> tuple[str, list[str]]:
    """`requests` are shared between all the shapes."""
    each = -(-requests // len(NAMES))
    rows, faults = zip(*(run(name, each, seed) for name in names), strict=True)
    header = ["Shape", "Honest requests", "Alarms", "Slips", "Requests struck", "Refused", "Wrong answers"]
    return figures.table(header, rows), [fault for found in faults for fault in found]
