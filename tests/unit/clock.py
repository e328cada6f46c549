"""A clock that moves only when a test moves it, and the base of the state machines that use one."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule

QUICK = settings(max_examples=100, stateful_step_count=40)


class Clock:
    now = 1000.0

    def __call__(self):
        return self.now


class Timed(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.clock = Clock()

    # Powers of two, so that sums are exact.
    @rule(seconds=st.sampled_from([1 / 32, 1 / 4, 1, 4, 16, 32, 512]))
    def pass_time(self, seconds):
        self.clock.now += seconds


def case(machine):
    machine.TestCase.settings = QUICK
    return machine.TestCase
