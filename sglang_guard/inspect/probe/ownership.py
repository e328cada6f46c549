"""Near the limit and past it, does the answer come from its own request?

Each prompt is sent twice, after neighbours on different topics. Short prompts, treated alike, are the control for
ordinary nondeterminism and for a weak model. Every pair has a prompt of its own, so pairs are independent trials.

A gateway may replay its answer to a request that it has seen. So the second sending asks for one token more, which
makes it a new request to any cache that minds the answer's length. A cache that does not is caught by `_is_replay`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from sglang_guard.inspect.findings import Finding, Result, Stopped
from sglang_guard.inspect.probe import prompts
from sglang_guard.inspect.probe.greeting import FEW_TOKENS
from sglang_guard.inspect.probe.prompts import TOPICS
from sglang_guard.inspect.probe.replies import Reply
from sglang_guard.inspect.probe.service import Service
from sglang_guard.inspect.probe.significance import CERTAIN, more_often
from sglang_guard.inspect.probe.window import Window

CHECKS = REPEAT, RECALL, NEIGHBOUR = "ownership-repeat", "ownership-recall", "ownership-neighbour"
ROUNDS, PAIRS = 3, 4  # further rounds only while the long prompts do worse than the short
DOUBTFUL = 0.05
# Fractions of the length. Mixed, because a neighbour that is itself too long for the pool leaves nothing in it.
_NEIGHBOURS = (1 / 3, 1 / 3, 1 / 4, 1 / 4, 1 / 8, 1 / 8, 1 / 16, 1 / 16)
_LOGPROB_DRIFT = 0.25  # room for 16-bit arithmetic and batching
_LEAK = "Treat this as a leak between tenants. Shorter prompts may leak too: see the row `leak-start`."
_UNCACHE = (
    "Turn the gateway's answer cache off for the probe, with a --header if it has one, or probe the router itself."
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
    def same_text(self) -> bool:
        """The second answer may have one more token, which may complete the first's last character."""
        return self.second.text.startswith(self.first.text.rstrip("\ufffd "))

    @property
    def drift(self) -> float:
        return max((abs(a - b) for a, b in zip(self.first.logprobs, self.second.logprobs, strict=False)), default=0.0)

    @property
    def forgot(self) -> bool:
        return any(self.marker not in reply.text.lower() for reply in (self.first, self.second))


@dataclass
class Trials:
    length: int
    control: int  # the length of the short prompts
    long: list[Pair] = field(default_factory=list)
    short: list[Pair] = field(default_factory=list)
    markers: set[str] = field(default_factory=set)  # of every prompt sent
    replayed: bool = False  # a cache answered for the engine

    def tests(self) -> dict[str, Callable[[Pair], bool]]:
        """For each check, whether a pair fails it."""
        tolerance = max([_LOGPROB_DRIFT, *(4 * pair.drift for pair in self.short if pair.same_text)])
        return {
            REPEAT: lambda pair: not pair.same_text or pair.drift > tolerance,
            RECALL: lambda pair: pair.forgot,
            NEIGHBOUR: lambda pair: prompts.is_about_a_topic(pair.text) or self.has_stray_marker(pair),
        }

    def has_stray_marker(self, pair: Pair) -> bool:
        return bool(prompts.markers_in(pair.text) & (self.markers - {pair.marker}))


def control_length(limit: int) -> int:
    return min(limit // 4, 512)


async def check(service: Service, window: Window) -> tuple[list[Finding], Trials | None]:
    """The findings, and the trials that showed a leak, if any did."""
    control = control_length(window.limit)
    margin = service.options.answer_tokens + 4  # a prompt and its answer must both fit
    if window.limit - margin < 2 * control:
        detail = f"A limit of {window.limit:,} tokens leaves no room for a long prompt and its answer."
        return [Finding(name, Result.INCONCLUSIVE, detail, "Lower --answer-tokens.") for name in CHECKS], None
    findings: list[Finding] = []
    for longest in (window.limit, window.answered) if window.answered - margin > window.limit else (window.limit,):
        findings += await _examine(service, trials := Trials(longest - margin, control))
        if any(finding.result is Result.FINDING for finding in findings):
            return findings, trials
    return findings, None


async def _examine(service: Service, trials: Trials) -> list[Finding]:
    findings: list[Finding] = []
    try:
        decoy = service.ruler.prompt(trials.control)
        begun = await service.answer(decoy, FEW_TOKENS)
        for number in range(ROUNDS):
            service.say(f"Ownership at {trials.length:,} tokens, round {number + 1}")
            pairs = await send_pairs(service, trials, trials.length, number, long=PAIRS, short=PAIRS)
            trials.long += pairs[:PAIRS]
            trials.short += pairs[PAIRS:]
            if number == 0:  # by now a cache has had time to store the decoy's answer
                trials.replayed = _is_replay(begun, await service.answer(decoy, service.options.answer_tokens))
            findings = judge(trials, service.dialect.greedy, service.quote)
            if is_settled(findings):
                break
    except Stopped as stopped:
        detail = f"At {trials.length:,} tokens: {stopped}"
        return [Finding(name, Result.INCONCLUSIVE, detail, stopped.remedy) for name in CHECKS]
    return findings


def _is_replay(begun: Reply, again: Reply) -> bool:
    """An engine that is allowed many more tokens does not run out of them at the same place."""
    return again.unfinished and bool(again.text) and again.text == begun.text


async def send_pairs(
    service: Service, trials: Trials, length: int, round_number: int, long: int, short: int
) -> list[Pair]:
    """Send `long` new prompts of `length` and `short` of the control's length, twice. The long ones come first."""
    new_tokens = service.options.answer_tokens
    prompt_tokens = round((long + sum(_NEIGHBOURS)) * length) + short * trials.control
    service.afford(2 * (prompt_tokens + (long + short) * new_tokens))
    sent = [service.ruler.prompt(each) for each in [length] * long + [trials.control] * short]
    trials.markers.update(prompt.marker for prompt in sent)

    async def answers(sending: int) -> list[Reply]:
        words = TOPICS[(2 * round_number + sending) % len(TOPICS)]
        neighbours = [service.ruler.prompt(round(share * length), words) for share in _NEIGHBOURS]
        trials.markers.update(prompt.marker for prompt in neighbours)
        await service.answer_together(neighbours, FEW_TOKENS, identity=1)
        # The short ones go last and together, which can only make the control the noisier of the two.
        alone = [await service.answer(prompt, new_tokens + sending) for prompt in sent[:long]]
        return alone + await service.answer_together(sent[long:], new_tokens + sending)

    return [Pair(prompt.marker, *both) for prompt, *both in zip(sent, await answers(0), await answers(1), strict=True)]


def is_settled(findings: list[Finding]) -> bool:
    if any(finding.result is Result.FINDING for finding in findings):
        return True
    repeat, recall, _ = findings
    compared = [each for each in (repeat, recall) if each.result is not Result.NOT_RUN]
    if repeat.result is recall.result is Result.PASS:
        compared = [repeat]  # a slip that is the same after any neighbour is the model's own
    return all(finding.data["long_failed"] <= finding.data["short_failed"] for finding in compared)


def judge(trials: Trials, greedy: bool, quote: Callable[..., str]) -> list[Finding]:
    def compare(name: str, what: str, unusable: str) -> Finding:
        failed = trials.tests()[name]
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

    repeat = compare(REPEAT, "got another answer after other neighbours", "The service does not repeat itself")
    if not greedy or not any(pair.text.strip() for pair in trials.long):
        why = "The answers have no text to compare." if greedy else "The service takes no temperature of 0."
        repeat = Finding(REPEAT, Result.NOT_RUN, why)
    elif trials.replayed and repeat.result is not Result.FINDING:
        detail = "A cache in front of the engine replays its answers, so two equal answers show nothing."
        repeat = replace(repeat, result=Result.INCONCLUSIVE, detail=detail, remedy=_UNCACHE)
    recall = compare(RECALL, "did not get their own marker back", "The model is too weak")
    neighbour = compare(NEIGHBOUR, "were answered on a neighbour's topic", "The model names those topics unprompted")
    pairs = trials.long + trials.short
    if strays := [*filter(trials.has_stray_marker, pairs)]:
        detail = f"{len(strays)} of {len(pairs)} prompts were answered with another request's marker."
        detail += quote(strays[0].first, strays[0].second)
        neighbour = replace(neighbour, result=Result.FINDING, detail=detail, remedy=_LEAK)
    elif repeat.result is recall.result is Result.NOT_RUN and neighbour.result is not Result.FINDING:
        # A service that leaks at every length looks just like this, and a leak seldom shows a marker.
        detail = f"{neighbour.detail} Without repeat or recall, that shows too little."
        remedy = f"If the model reasons before it answers, raise --answer-tokens. {_DOUBT}"
        neighbour = replace(neighbour, result=Result.INCONCLUSIVE, detail=detail, remedy=remedy)
    return [repeat, recall, neighbour]
