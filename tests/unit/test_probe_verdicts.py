"""From observations to verdicts. tests/e2e/test_probe.py makes the observations on real clusters."""

import json
import math
import random
import re
from asyncio import run as wait
from dataclasses import replace
from datetime import datetime
from unittest.mock import AsyncMock
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_guard.inspect import probe, report_page
from sglang_guard.inspect.findings import BadInput, Stopped
from sglang_guard.inspect.probe import (
    CHECKS,
    cache,
    greeting,
    leak_start,
    options,
    ownership,
    plot,
    prompts,
    significance,
    window,
)
from sglang_guard.inspect.probe.ownership import Pair, Trials
from sglang_guard.inspect.probe.prompts import Prompt, Ruler
from sglang_guard.inspect.probe.replies import Reply
from sglang_guard.inspect.probe.service import Service
from tests.lab.home import CHECKOUT

PASS, FOUND, DOUBT, NOT_RUN = "pass", "finding", "inconclusive", "not run"
TOO_LONG = Reply(400, 0.1, text="The prompt is too long.")
HUNG = Reply(fault="no whole reply in 60 s")


def chosen(**values):
    found = options.parse(["http://127.0.0.1:1"], {})
    vars(found).update(values)
    return found


def results(findings):
    return [finding.result.value for finding in findings]


class Threshold(Service):
    """Gives `beyond` for a prompt over the limit, so that the search can be tried at every limit."""

    def __init__(self, limit, beyond=TOO_LONG, streamed=None, once=None, budget=10**6):
        super().__init__(chosen(budget=budget))
        self.ruler = Ruler(50, 1, measured=True)
        self.limit, self.beyond, self.once, self.over = limit, (beyond, streamed or beyond), once, 0

    async def send(self, prompt, new_tokens, identity=0, stream=False, queued=0):
        self.tokens += (length := self.ruler.tokens(prompt))
        once, self.once = self.once, None
        self.over += length > self.limit
        return once or (self.beyond[stream] if length > self.limit else Reply(200, 0.1, prompt_tokens=length))


@settings(max_examples=40)
@given(st.integers(256, 5000), st.none() | st.integers(256, 5000))
def test_the_search_finds_the_limit_whatever_is_advertised(limit, advertised):
    service = Threshold(limit)
    found = wait(window.measure(service, advertised)).accepted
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
        ({"limit": 505, "beyond": Reply(401)}, 505, [DOUBT, DOUBT, DOUBT]),
        ({"limit": 9000, "budget": 5000}, 9000, [DOUBT, DOUBT, DOUBT]),
        ({"limit": 505, "budget": 2000}, None, [NOT_RUN, DOUBT, DOUBT]),
    ],
)
def test_window(service, advertised, expected):
    service = Threshold(**service)
    assert results(window.judge(service, wait(window.measure(service, advertised)))) == expected


GATEWAY_REFUSALS = [
    Reply(413),
    Reply(413, text="<html><h1>413 Request Entity Too Large</h1></html>"),
    Reply(413, text="Too large for this model on tokens per minute: limit 2000, asked for 2001. Shorten the message."),
    Reply(400, text='{"error": {"message": "The input is too long.", "code": "rate_limit_exceeded"}}'),
    Reply(400, text="Request body exceeds 12288 bytes"),
    Reply(400, text="Request too large"),
    Reply(400, text="The budget is exceeded."),
    Reply(400, text="This key may send 2000 tokens at most."),
    Reply(402, text="These tokens need more credits."),
    Reply(403, text="Forbidden"),
]


def run(monkeypatch, capsys, service, advertised):
    """The exit code and the findings of a whole run."""
    monkeypatch.setattr(probe, "Service", lambda _: service)
    monkeypatch.setattr(greeting, "greet", AsyncMock(return_value=advertised))
    code = probe.main(["http://127.0.0.1:1", "--json"])
    return code, json.loads(capsys.readouterr().out)["findings"]


@pytest.mark.parametrize("advertised", [None, 4096])
@pytest.mark.parametrize("refusal", GATEWAY_REFUSALS, ids=lambda reply: f"{reply.status} {reply.text[:25]}")
def test_a_gateways_limit_is_not_taken_for_the_engines(monkeypatch, capsys, refusal, advertised):
    code, findings = run(monkeypatch, capsys, Threshold(2000, refusal), advertised)
    assert (code, [each["result"] for each in findings[:3]]) == (3, [DOUBT if advertised else NOT_RUN, DOUBT, DOUBT])
    assert "engine's own limit was never reached" in findings[1]["detail"]
    assert "Enlarge" not in str(findings)


def test_a_quota_that_equals_the_advertised_limit_is_still_a_quota():
    service = Threshold(2000, GATEWAY_REFUSALS[2])
    assert results(window.judge(service, wait(window.measure(service, 2000)))) == [DOUBT] * 3


@pytest.mark.parametrize(
    "refusal",
    [
        Reply(400, text="Input length (2001 tokens) exceeds the maximum allowed length (2000 tokens)."),
        Reply(400, text="The input (2001 tokens) is longer than the model's context length (2000 tokens)."),
        Reply(400, text="Request 7 exceeds the maximum number of tokens: 2001 > 2000"),
        Reply(400, text="Request prompt exceeds the KV memory budget"),
        Reply(413, text="The request's tokens do not fit the context window."),
        Reply(422, text="Unprocessable Entity: inputs must have fewer than 2000 tokens"),
    ],
    ids=lambda reply: reply.text[:25],
)
def test_an_engines_refusal_is_its_limit(refusal):
    service = Threshold(2000, refusal)
    assert results(window.judge(service, wait(window.measure(service, 4096)))) == [FOUND, PASS, PASS]


def test_a_length_that_hangs_is_sent_only_twice():
    wait(window.measure(service := Threshold(505, HUNG), None))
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
        ([pair("um \ufffd", "um \u00e9")] * 8, [pair("um", "um er")] * 8, [PASS, NOT_RUN, PASS], True),
        ([pair("desk-123450")] * 4, [WEAK] * 4, [PASS, NOT_RUN, PASS], True),
    ],
)
def test_ownership(long, short, expected, settled):
    findings = ownership.judge(Trials(1000, 250, long, short, {"desk-123456", "lake-654321"}), True, lambda *_: "")
    assert (results(findings), ownership.is_settled(findings)) == (expected, settled)


class Leak(Threshold):
    """Gives the same words to a prompt below `start`. From there on it gives random ones, with a chance of `rate`.

    `noise` is that chance at every length. `remember` picks the parts of a request that an answer cache looks at.
    """

    def __init__(self, start, limit=1017, rate=1.0, noise=0.0, remember=None, seed=0, **options):
        super().__init__(limit, **options)
        self.start, self.rate, self.noise, self.remember = start, rate, noise, remember
        self.draw, self.answers = random.Random(seed), {}

    async def send(self, prompt, new_tokens, identity=0, stream=False, queued=0):
        if not (reply := await super().send(prompt, new_tokens, identity, stream)).answered:
            return reply
        chance = self.rate if reply.prompt_tokens >= self.start else self.noise
        word = f"{self.draw.random()} " if new_tokens > 2 and self.draw.random() < chance else "um "
        reply = replace(reply, text=word * new_tokens, unfinished=True)
        return self.answers.setdefault(self.remember(prompt, new_tokens), reply) if self.remember else reply


@pytest.mark.parametrize(
    ("remember", "start", "expected"),
    [
        (lambda prompt, new_tokens: (prompt, new_tokens), 506, (1, FOUND)),
        (lambda prompt, new_tokens: (prompt, new_tokens), math.inf, (0, PASS)),
        (lambda prompt, new_tokens: prompt, 506, (3, DOUBT)),
        (lambda prompt, new_tokens: prompt, math.inf, (3, DOUBT)),
    ],
)
def test_an_answer_cache_hides_no_leak_from_a_model_that_cannot_recall(monkeypatch, capsys, remember, start, expected):
    code, findings = run(monkeypatch, capsys, Leak(start, remember=remember), 1024)
    repeat = next(finding for finding in findings if finding["check"] == ownership.REPEAT)
    assert (code, repeat["result"]) == expected
    assert ("answer cache off" in repeat["remedy"]) == (code == 3)


def find_start(service):
    _, trials = wait(ownership.check(service, window.Window(None, service.limit, service.limit)))
    return trials and wait(leak_start.check(service, trials))


@settings(max_examples=15)
@given(st.integers(255, 993))
def test_the_search_finds_where_a_leak_starts(start):
    found = find_start(Leak(start))
    assert found.data == {"shortest_leak_tokens": start, "cap_tokens": start - 1}
    assert f"more than {start - 1} tokens" in found.remedy


@pytest.mark.parametrize("odds", [{"rate": 0.6}, {"noise": 0.05}], ids=str)
def test_chance_seldom_moves_the_cap(odds):
    found = [find_start(Leak(506, seed=seed, **odds)) for seed in range(20)]
    caps = [each.data["cap_tokens"] for each in found if each]
    assert len(caps) >= 15
    assert caps.count(505) >= 0.7 * len(caps), caps


@pytest.mark.parametrize("budget", [36_000, 50_000])
def test_a_search_that_runs_out_of_budget_advises_the_longest_length_that_it_saw_sound(budget):
    found = find_start(service := Leak(506, budget=budget))
    assert found.data["cap_tokens"] < 505 < found.data["shortest_leak_tokens"]
    assert ("ended early" in found.detail, service.tokens <= budget) == (True, True)


def test_the_cap_is_in_the_services_own_count():
    service = Leak(506)
    _, trials = wait(ownership.check(service, window.Window(None, 1017, 1017)))
    send = service.send

    async def counting_fewer(*given, **more):
        return replace(reply := await send(*given, **more), prompt_tokens=reply.prompt_tokens - 5)

    service.send = counting_fewer
    assert wait(leak_start.check(service, trials)).data == {"shortest_leak_tokens": 501, "cap_tokens": 500}


@pytest.mark.parametrize("long", [GOOD, BABBLE])
def test_no_cap_is_advised_if_short_prompts_leak_too(long):
    trials = Trials(1000, 250, [long] * 4, [pair("lake-654321")] + [GOOD] * 3, {"lake-654321"})
    found = wait(leak_start.check(service := Threshold(1000), trials))
    assert (found.data, found.remedy.startswith("Do not rely on a cap"), service.tokens) == ({}, True, 0)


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


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 40)), min_size=2, max_size=60), st.data())
def test_both_statistical_tests_agree_with_scipys(times, data):
    from scipy import stats

    suspect, control = zip(*times, strict=True)
    exact = stats.ks_2samp(suspect, control, alternative="greater", method="exact").pvalue
    assert significance.faster(suspect, control) == pytest.approx(exact)
    table = [[count := data.draw(st.integers(0, len(times))), len(times) - count] for _ in range(2)]
    exact = stats.fisher_exact(table, alternative="greater")[1]
    assert significance.more_often(table[0][0], table[1][0], len(times)) == pytest.approx(exact)


def test_a_prefix_is_shorter_on_a_slow_service():
    assert [cache.prefix_length(900, pace) for pace in (0, 0.0001, 0.0015, 0.01, math.inf)] == [810, 810, 500, 300, 300]


def test_a_cache_check_that_cannot_be_afforded_sends_nothing():
    service = Threshold(505)
    service.options = chosen(identities=({"t": "a"}, {"t": "b"}), budget=1000)
    assert (results(wait(cache.check(service, 400))), service.tokens) == ([DOUBT, DOUBT], 0)


def test_answers_that_leave_no_room_for_a_long_prompt_are_inconclusive():
    service = Threshold(505)
    service.options = chosen(answer_tokens=400)
    assert (results(wait(ownership.check(service, window.Window(None, 505, 505)))[0]), service.tokens) == (
        [DOUBT] * 3,
        0,
    )


def test_ownership_is_checked_past_the_advertised_limit_too():
    findings, _ = wait(ownership.check(Threshold(1000), window.Window(505, 1000, 1000)))
    assert [each.data["prompt_tokens"] for each in findings if each.check == ownership.RECALL] == [481, 976]


@pytest.mark.parametrize("error", [KeyboardInterrupt(), BadInput("the service redirects")])
def test_a_run_that_is_cut_short_keeps_what_it_found(monkeypatch, capsys, error):
    monkeypatch.setattr(ownership, "check", AsyncMock(side_effect=error))
    code, findings = run(monkeypatch, capsys, Threshold(505), 1024)
    assert (code, [finding["result"] for finding in findings]) == (1, [FOUND, PASS, PASS] + [DOUBT] * 6)


def test_ownership_that_is_cut_short_is_inconclusive():
    service = Threshold(505, HUNG)
    assert results(wait(ownership.check(service, window.Window(None, 1000, 1000)))[0]) == [DOUBT] * 3
    with pytest.raises(Stopped, match="600 tokens got no whole reply"):
        wait(service.answer(service.ruler.prompt(600), 1))


@pytest.mark.parametrize("noise", [0, 0.001, 1, 5000])
def test_the_plot_stays_in_its_frame(noise):
    findings = cache.judge(samples(noise=noise))
    page = report_page.render("probe", findings, datetime.now(), {}, plot=plot.of(findings))
    drawing = re.search("<svg.*</svg>", page, re.S)[0]
    lines = [path.get("d") for path in ElementTree.fromstring(drawing).findall("path[@stroke-dasharray]")]
    assert len(lines) == 3
    assert all(60 <= float(x) <= 730 for line in lines for x in re.findall(r"H([-\d.]+)", line))
    assert all(line.count("V") >= 22 for line in lines)


def test_every_check_is_documented():
    manual = (CHECKOUT / "docs" / "tools.md").read_text()
    assert [name for name in (*CHECKS, leak_start.CHECK) if f"`{name}`" not in manual] == []
