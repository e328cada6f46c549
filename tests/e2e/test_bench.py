"""The benchmark's switch: each arm must really be what its name says."""

import pytest

from tests.lab.cluster.client import greedy, metric, post, prompt
from tests.lab.faults.slip_traffic import flush
from tests.lab.measure import end_to_end
from tests.lab.measure.bench import own_time
from tests.lab.measure.switch import Mode


def test_a_ratio_finds_a_small_cost_among_slow_turns():
    base = [100 + turn % 7 for turn in range(100)]
    other = [rate * 0.99 * {0: 0.6, 1: 1.4}.get(turn % 10, 1 + (turn % 3 - 1) / 200) for turn, rate in enumerate(base)]
    assert end_to_end.ratio(base, other) == "0.990 (0.989 to 0.991)"


@pytest.mark.full
def test_the_guards_own_time_can_be_measured():
    table = own_time("1.0.1")
    assert [float(row.split()[1]) > 0 for row in table.splitlines()[2:]] == [True, True]


@pytest.mark.full
def test_each_arm_runs_its_own_protections_and_no_other():
    def counts(decode):
        steps = "sglang_guard_step_seconds_count"
        found = [metric(decode.url, "sglang_guard_handoffs_total", result="verified")]
        found.append(metric(decode.url, "sglang_guard_write_checks_total", copy="handoff"))
        return found + [metric(decode.url, steps, step=step) for step in ("scrub", "kv_digest")]

    with end_to_end.serve("1.0.1") as bench:
        decode, answers = bench.pair.decode, []
        for mode, expected in [
            (Mode.STOCK, [0, 0, 0, 0]),
            (Mode.SCRUB, [1, 1, 1, 0]),
            (Mode.GUARDED, [1, 1, 0, 0]),
            (Mode.STOCK, [0, 0, 0, 0]),
            (Mode.NO_WRITE_CHECK, [1, 0, 0, 0]),
            (Mode.DIGEST, [1, 1, 0, 1]),
        ]:
            # The ledger would refuse what a stock turn has cached without tags. Only a guarded arm can flush.
            bench.set_mode(Mode.GUARDED)
            flush(bench.pair.prefill)
            bench.set_mode(mode)
            before = counts(decode)
            answers.append(post(f"{bench.url}/generate", greedy(prompt(30))).tokens)
            assert [now - then for now, then in zip(counts(decode), before, strict=True)] == expected, mode
            over_long = post(f"{decode.url}/generate", greedy(prompt(1100), stream=True, **bench.pair.room()))
            assert over_long.status == (200 if mode is Mode.STOCK else 400)
        assert answers == answers[:1] * 6
