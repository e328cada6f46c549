"""Near the limit and past it, does the answer come from its own request?

Each prompt is sent twice, after neighbours on different topics. Short prompts, treated alike, are the control for
ordinary nondeterminism and for a weak model. Every pair has a prompt of its own, so pairs are independent trials.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from sglang_guard.inspect.findings import Finding, Result
from sglang_guard.inspect.probe import prompts
from sglang_guard.inspect.probe.greeting import FEW_TOKENS
from sglang_guard.inspect.probe.prompts import TOPICS, Prompt
from sglang_guard.inspect.probe.replies import Reply
from sglang_guard.inspect.probe.service import Service, Stopped
from sglang_guard.inspect.probe.significance import CERTAIN, more_often
from sglang_guard.inspect.probe.window import Window

CHECKS = REPEAT, RECALL, NEIGHBOUR = "ownership-repeat", "ownership-recall", "ownership-neighbour"
ROUNDS, PAIRS = 3, 4  # further rounds only while the long prompts do worse than the short
DOUBTFUL = 0.05
# Fractions of the length. Mixed, because a neighbour that is itself too long for the pool leaves nothing in it.
_NEIGHBOURS = (1 / 3, 1 / 3, 1 / 4, 1 / 4, 1 / 8, 1 / 8, 1 / 16, 1 / 16)
_LOGPROB_DRIFT = 0.25  # room for 16-bit arithmetic and batching
_LEAK = (
    "Treat this as a leak between tenants. Refuse prompts of this length at the gateway now, "
    "then run `sglang-guard audit` on the workers."
)
_DOUBT = "Run the probe again, and `sglang-guard audit` on the workers."


@dataclass(frozen=True)
class Pair:
    marker: str
    first: Reply
    second: Reply

    @property
    def text(self) -> str:
        return f"{self.first.text}\n{self.second.text}"

    @property
    def drift(self) -> float:
        return max((abs(a - b) for a, b in zip(self.first.logprobs, self.second.logprobs, strict=False)), default=0.0)

    @property
    def forgot(self) -> bool:
        return any(self.marker not in reply.text.lower() for reply in (self.first, self.second))


@dataclass
class Trials:
    length: int
    long: list[Pair] = field(default_factory=list)
    short: list[Pair] = field(default_factory=list)
    markers: set[str] = field(default_factory=set)  # of every prompt sent


def control_length(limit: int) -> int:
    return min(limit // 4, 512)


def check(service: Service, window: Window) -> list[Finding]:
    control = control_length(window.limit)
    margin = service.options.answer_tokens + 4  # a prompt and its answer must both fit
    if window.limit - margin < 2 * control:
        detail = f"A limit of {window.limit:,} tokens leaves no room for a long prompt and its answer."
        return [Finding(name, Result.INCONCLUSIVE, detail, "Lower --answer-tokens.") for name in CHECKS]
    findings = _examine(service, window.limit - margin, control)
    if window.answered - margin > window.limit and all(finding.result is not Result.FINDING for finding in findings):
        findings += _examine(service, window.answered - margin, control)
    return findings


def _examine(service: Service, length: int, control: int) -> list[Finding]:
    trials = Trials(length)
    findings: list[Finding] = []
    try:
        for number in range(ROUNDS):
            service.say(f"Ownership at {length:,} tokens, round {number + 1}")
            _round(service, trials, control, number)
            findings = judge(trials, service.dialect.greedy, service.quote)
            if is_settled(findings):
                break
    except Stopped as stopped:
        detail = f"At {length:,} tokens: {stopped}"
        return [Finding(name, Result.INCONCLUSIVE, detail, stopped.remedy) for name in CHECKS]
    return findings


def _round(service: Service, trials: Trials, control: int, number: int) -> None:
    new_tokens = service.options.answer_tokens
    service.afford(2 * round((PAIRS + sum(_NEIGHBOURS)) * trials.length + PAIRS * (control + 2 * new_tokens)))
    long = [service.ruler.prompt(trials.length) for _ in range(PAIRS)]
    short = [service.ruler.prompt(control) for _ in range(PAIRS)]

    def after(topic: int) -> list[Reply]:
        words = TOPICS[topic % len(TOPICS)]
        neighbours = [service.ruler.prompt(round(share * trials.length), words) for share in _NEIGHBOURS]
        trials.markers.update(prompt.marker for prompt in neighbours)
        service.answer_together(neighbours, FEW_TOKENS, key=1)
        # The short ones go last and together, which can only make the control the noisier of the two.
        alone = [service.answer(prompt, new_tokens) for prompt in long]
        return alone + service.answer_together(short, new_tokens)

    sent: list[Prompt] = long + short
    trials.markers.update(prompt.marker for prompt in sent)
    answers = zip(sent, after(2 * number), after(2 * number + 1), strict=True)
    pairs = [Pair(prompt.marker, first, second) for prompt, first, second in answers]
    trials.long += pairs[:PAIRS]
    trials.short += pairs[PAIRS:]


def is_settled(findings: list[Finding]) -> bool:
    if any(finding.result is Result.FINDING for finding in findings):
        return True
    repeat, recall, _ = findings
    compared = [each for each in (repeat, recall) if each.result is not Result.NOT_RUN]
    if repeat.result is recall.result is Result.PASS:
        compared = [repeat]  # a slip that is the same after any neighbour is the model's own
    return all(finding.data["long_failed"] <= finding.data["short_failed"] for finding in compared)


def judge(trials: Trials, greedy: bool, quote: Callable[..., str]) -> list[Finding]:
    def compare(name: str, failed: Callable[[Pair], bool], what: str, unusable: str) -> Finding:
        bad, control, total = [*filter(failed, trials.long)], sum(map(failed, trials.short)), len(trials.long)
        p = more_often(len(bad), control, total)
        detail = (
            f"{len(bad)} of {total} prompts of {trials.length:,} tokens {what}, and {control} of {total} short ones"
        )
        data = dict(prompt_tokens=trials.length, trials=total, long_failed=len(bad), short_failed=control, p=p)  # noqa: C408
        said = quote(bad[0].first, bad[0].second) if bad else ""
        if p < CERTAIN:
            return Finding(name, Result.FINDING, f"{detail} (p = {p:.0e}).{said}", _LEAK, data=data)
        if 2 * control >= total:
            return Finding(name, Result.NOT_RUN, f"{unusable}: {detail}.", data=data)
        if p < DOUBTFUL:
            return Finding(name, Result.INCONCLUSIVE, f"{detail} (p = {p:.1g}).{said}", _DOUBT, data=data)
        return Finding(name, Result.PASS, f"{detail}.", data=data)

    tolerance = max([_LOGPROB_DRIFT, *(4 * pair.drift for pair in trials.short if pair.first.text == pair.second.text)])
    repeat = compare(
        REPEAT,
        lambda pair: pair.first.text != pair.second.text or pair.drift > tolerance,
        "got another answer after other neighbours",
        "The service does not repeat itself",
    )
    if not greedy or not any(pair.text.strip() for pair in trials.long):
        why = "The answers have no text to compare." if greedy else "The service takes no temperature of 0."
        repeat = Finding(REPEAT, Result.NOT_RUN, why)
    recall = compare(RECALL, lambda pair: pair.forgot, "did not get their own marker back", "The model is too weak")
    neighbour = compare(
        NEIGHBOUR,
        lambda pair: prompts.is_about_a_topic(pair.text),
        "were answered on a neighbour's topic",
        "The model names those topics unprompted",
    )
    pairs = trials.long + trials.short
    if strays := [pair for pair in pairs if prompts.markers_in(pair.text) & (trials.markers - {pair.marker})]:
        detail = f"{len(strays)} of {len(pairs)} prompts were answered with another request's marker."
        detail += quote(strays[0].first, strays[0].second)
        neighbour = replace(neighbour, result=Result.FINDING, detail=detail, remedy=_LEAK)
    elif repeat.result is recall.result is Result.NOT_RUN and neighbour.result is not Result.FINDING:
        # A service that leaks at every length looks just like this, and a leak seldom shows a marker.
        detail = f"{neighbour.detail} Without repeat or recall, that shows too little."
        remedy = f"If the model reasons before it answers, raise --answer-tokens. {_DOUBT}"
        neighbour = replace(neighbour, result=Result.INCONCLUSIVE, detail=detail, remedy=remedy)
    return [repeat, recall, neighbour]
