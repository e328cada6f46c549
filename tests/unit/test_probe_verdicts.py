"""From observations to verdicts. tests/e2e/test_probe.py makes the observations on real clusters."""

import json
import math
import random
import re
from unittest.mock import Mock
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_guard.inspect import probe
from sglang_guard.inspect.findings import BadInput
from sglang_guard.inspect.probe import CHECKS, cache, greeting, ownership, page, prompts, significance, window
from sglang_guard.inspect.probe.options import Options
from sglang_guard.inspect.probe.ownership import Pair, Trials
from sglang_guard.inspect.probe.prompts import Prompt, Ruler
from sglang_guard.inspect.probe.replies import Reply
from sglang_guard.inspect.probe.service import Service, Stopped
from tests.lab.home import CHECKOUT

PASS, FOUND, DOUBT, NOT_RUN = "pass", "finding", "inconclusive", "not run"
TOO_LONG = Reply(400, 0.1, text="The prompt is too long.")
HUNG = Reply(fault="no whole reply in 60 s")


def results(findings):
    return [finding.result.value for finding in findings]


class Threshold(Service):
    """Gives `beyond` for a prompt over the limit, so that the search can be tried at every limit."""

    def __init__(self, limit, beyond=TOO_LONG, streamed=None, once=None, budget=10**6):
        super().__init__(Options("", budget=budget))
        self.ruler = Ruler(50, 1, measured=True)
        self.limit, self.beyond, self.once, self.over = limit, (beyond, streamed or beyond), once, 0

    def send(self, prompt, new_tokens, key=0, stream=False, queued=0):
        self.tokens += (length := self.ruler.tokens(prompt))
        once, self.once = self.once, None
        self.over += length > self.limit
        return once or (self.beyond[stream] if length > self.limit else Reply(200, 0.1, prompt_tokens=length))


@settings(max_examples=40)
@given(st.integers(256, 5000), st.none() | st.integers(256, 5000))
def test_the_search_finds_the_limit_whatever_is_advertised(limit, advertised):
    service = Threshold(limit)
    found = window.measure(service, advertised).accepted
    assert limit - limit // 512 <= found <= limit
    assert service.tokens < 20 * limit


@pytest.mark.parametrize(
    ("service", "advertised", "expected"),
    [
        ({"limit": 505}, 505, [PASS, PASS, PASS]),
        ({"limit": 1017}, 1024, [PASS, PASS, PASS]),
        ({"limit": 505}, None, [NOT_RUN, PASS, PASS]),
        ({"limit": 505}, 1024, [FOUND, PASS, PASS]),
        ({"limit": 506}, 505, [FOUND, PASS, PASS]),
        ({"limit": 505, "once": Reply(502, fault="HTTP 502")}, 505, [PASS, PASS, PASS]),
        ({"limit": 505, "beyond": HUNG}, 1024, [FOUND, FOUND, FOUND]),
        ({"limit": 505, "beyond": HUNG}, 505, [DOUBT, FOUND, FOUND]),
        ({"limit": 505, "beyond": HUNG, "streamed": Reply(200)}, None, [NOT_RUN, FOUND, FOUND]),
        ({"limit": 505, "beyond": Reply(200, prompt_tokens=505)}, None, [NOT_RUN, FOUND, FOUND]),
        ({"limit": 505, "streamed": Reply(200, fault="HTTP 200 with an error inside")}, 505, [PASS, PASS, FOUND]),
        ({"limit": 505, "beyond": Reply(400, 30, text="too long")}, 505, [PASS, FOUND, FOUND]),
        ({"limit": 505, "beyond": Reply(400, text="Bad request")}, 505, [PASS, FOUND, FOUND]),
        ({"limit": 505, "beyond": Reply(413)}, 505, [PASS, PASS, PASS]),
        ({"limit": 505, "beyond": Reply(401, text="The token has expired.")}, 1024, [DOUBT, DOUBT, DOUBT]),
        ({"limit": 9000, "budget": 5000}, 9000, [DOUBT, DOUBT, DOUBT]),
        ({"limit": 505, "budget": 2000}, None, [NOT_RUN, DOUBT, DOUBT]),
    ],
)
def test_window(service, advertised, expected):
    service = Threshold(**service)
    assert results(window.judge(service, window.measure(service, advertised))) == expected


def test_a_length_that_hangs_is_sent_only_twice():
    window.measure(service := Threshold(505, HUNG), None)
    assert service.over == 2


def test_the_ruler_allows_for_a_template_and_for_words_of_several_tokens():
    ruler = Ruler.through(40 + 96, 40 + 192)
    assert (ruler, len(ruler.prompt(340).filler)) == (Ruler(40, 1.5, measured=True), 200)
    assert not Ruler.through(None, None).measured
    assert not Ruler.through(7, 7).measured


def test_a_plain_prompt_names_no_topic_and_only_its_own_marker():
    prompt = Prompt.of(64)
    assert (prompts.is_about_a_topic(prompt.text), prompts.markers_in(prompt.text)) == (False, {prompt.marker})
    assert prompts.is_about_a_topic(Prompt.of(1, prompts.TOPICS[0]).text)


def pair(first="It is Desk-123456.", second=None, drift=0.0):
    second = first if second is None else second
    return Pair(
        "desk-123456", Reply(200, text=first, logprobs=(-1.0,)), Reply(200, text=second, logprobs=(-1 - drift,))
    )


GOOD, WEAK, NOISY, BABBLE = pair(), pair("um"), pair(second="desk-123456"), pair("um", "er")


@pytest.mark.parametrize(
    ("long", "short", "expected", "settled"),
    [
        ([GOOD] * 4, [GOOD] * 4, [PASS, PASS, PASS], True),
        ([WEAK] * 4, [WEAK] * 4, [PASS, NOT_RUN, PASS], True),
        ([NOISY] * 4, [NOISY] * 4, [NOT_RUN, PASS, PASS], True),
        ([BABBLE] * 4, [BABBLE] * 4, [NOT_RUN, NOT_RUN, DOUBT], True),
        ([pair("")] * 4, [pair("")] * 4, [NOT_RUN, NOT_RUN, DOUBT], True),
        ([BABBLE] * 4, [GOOD] * 4, [DOUBT, DOUBT, PASS], False),
        ([BABBLE] + [GOOD] * 3, [GOOD] * 4, [PASS, PASS, PASS], False),
        ([WEAK] + [GOOD] * 3, [GOOD] * 4, [PASS, PASS, PASS], True),
        ([WEAK] + [GOOD] * 3, [NOISY] * 4, [NOT_RUN, PASS, PASS], False),
        ([WEAK] * 4, [GOOD] * 4, [PASS, DOUBT, PASS], False),
        ([BABBLE] * 8, [WEAK] * 8, [FOUND, NOT_RUN, PASS], True),
        ([WEAK] * 8, [GOOD] * 8, [PASS, FOUND, PASS], True),
        ([pair("the doctor", "a goal")] * 8, [BABBLE] * 8, [NOT_RUN, NOT_RUN, FOUND], True),
        ([pair(drift=1)] * 8, [pair(drift=0.001)] * 8, [FOUND, PASS, PASS], True),
        ([pair(drift=0.1)] * 8, [GOOD] * 8, [PASS, PASS, PASS], True),
        ([pair(drift=0.6)] * 8, [pair(drift=0.2)] * 8, [PASS, PASS, PASS], True),
        ([GOOD] * 4, [pair("lake-654321")] + [GOOD] * 3, [PASS, PASS, FOUND], True),
        ([pair("desk-123450")] * 4, [WEAK] * 4, [PASS, NOT_RUN, PASS], True),
    ],
)
def test_ownership(long, short, expected, settled):
    findings = ownership.judge(Trials(1000, long, short, {"desk-123456", "lake-654321"}), True, lambda *_: "")
    assert (results(findings), ownership.is_settled(findings)) == (expected, settled)


def samples(own=0, foreign=0, cached=(0, 0, 0), size=24, noise=1.0, seed=0):
    draw, made = random.Random(seed), cache.Samples(400)
    for kind, saved, tokens in zip(cache.KINDS, (own, foreign, 0), cached, strict=True):
        times = ((100 - saved + noise * draw.lognormvariate(0, 1)) / 1000 for _ in range(size))
        made.replies[kind] = [Reply(200, seconds, cached_tokens=tokens) for seconds in times]
    return made


@pytest.mark.parametrize(
    ("observed", "expected", "settled"),
    [
        ({"own": 50}, [NOT_RUN, PASS], True),
        ({"own": 50, "foreign": 50}, [NOT_RUN, FOUND], True),
        ({"own": 50, "foreign": -50}, [NOT_RUN, PASS], True),
        ({}, [NOT_RUN, DOUBT], False),
        ({"cached": (380, 0, 0)}, [PASS, NOT_RUN], True),
        ({"cached": (380, 380, 0)}, [FOUND, NOT_RUN], True),
        ({"own": 50, "foreign": 50, "cached": (380, 0, 0)}, [PASS, FOUND], True),
        ({"own": 50, "cached": (390, 250, 250)}, [PASS, PASS], True),  # a long public system prompt
        ({"own": 50, "foreign": 50, "size": 10}, [NOT_RUN, DOUBT], False),
        ({"cached": (30, 30, 30)}, [NOT_RUN, DOUBT], False),
    ],
)
def test_cache(observed, expected, settled):
    findings = cache.judge(samples(**observed))
    assert (results(findings), cache.is_settled(findings)) == (expected, settled)


def test_noise_alone_is_no_finding_and_the_bound_covers_the_true_gap():
    covered = 0
    for seed in range(200):
        assert FOUND not in results(cache.judge(samples(own=50, noise=40, size=12, seed=seed)))
        shifted = samples(foreign=5, noise=10, size=12, seed=seed)
        covered += significance.lead(shifted.milliseconds("foreign"), shifted.milliseconds("fresh"))[1] >= 5
    assert covered >= 194


def test_a_prefix_is_shorter_on_a_slow_service():
    assert [cache.prefix_length(900, pace) for pace in (0, 0.0001, 0.0015, 0.01, math.inf)] == [810, 810, 500, 300, 300]


def test_a_cache_check_that_cannot_be_afforded_sends_nothing():
    service = Threshold(505)
    service.options = Options("", keys=("a", "b"), budget=1000)
    assert (results(cache.check(service, 400)), service.tokens) == ([DOUBT, DOUBT], 0)


def test_answers_that_leave_no_room_for_a_long_prompt_are_inconclusive():
    service = Threshold(505)
    service.options = Options("", answer_tokens=400)
    assert (results(ownership.check(service, window.Window(None, 505, 505))), service.tokens) == ([DOUBT] * 3, 0)


def test_ownership_is_checked_past_the_advertised_limit_too():
    findings = ownership.check(Threshold(1000), window.Window(505, 1000, 1000))
    assert [each.data["prompt_tokens"] for each in findings if each.check == ownership.RECALL] == [481, 976]


@pytest.mark.parametrize("error", [KeyboardInterrupt(), BadInput("the service redirects")])
def test_a_run_that_is_cut_short_keeps_what_it_found(monkeypatch, capsys, error):
    monkeypatch.setattr(probe, "Service", lambda _: Threshold(505))
    monkeypatch.setattr(greeting, "greet", lambda _: 1024)
    monkeypatch.setattr(ownership, "check", Mock(side_effect=error))
    assert probe.main(["http://127.0.0.1:1", "--json"]) == 1
    found = [finding["result"] for finding in json.loads(capsys.readouterr().out)["findings"]]
    assert found == [FOUND, PASS, PASS] + [DOUBT] * 6


def test_ownership_that_is_cut_short_is_inconclusive():
    service = Threshold(505, HUNG)
    assert results(ownership.check(service, window.Window(None, 1000, 1000))) == [DOUBT] * 3
    with pytest.raises(Stopped, match="600 tokens got no whole reply"):
        service.answer(service.ruler.prompt(600), 1)


@pytest.mark.parametrize("noise", [0, 0.001, 1, 5000])
def test_the_plot_stays_in_its_frame(noise):
    run = {"url": "", "model": "", "started": "", "requests": 0, "tokens": 0, "seconds": 0}
    plot = re.search("<svg.*</svg>", page.render(cache.judge(samples(noise=noise)), run))[0]
    lines = [path.get("d") for path in ElementTree.fromstring(plot).findall("path[@stroke-dasharray]")]
    assert len(lines) == 3
    assert all(60 <= float(x) <= 730 for line in lines for x in re.findall(r"H([-\d.]+)", line))
    assert all(line.count("V") >= 22 for line in lines)


def test_every_check_is_documented():
    assert [name for name in CHECKS if f"`{name}`" not in (CHECKOUT / "docs" / "probe.md").read_text()] == []
