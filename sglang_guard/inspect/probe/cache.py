"""Does one identity hit a prefix that the other put in the cache?

A sample is two requests: one primes, the next is measured. The second identity makes every measured request, and the
kinds come in random order, so without a shared cache nothing tells foreign samples from fresh ones, whatever the load.
The timing test is that of Gu et al., arXiv 2502.07776.
"""

from __future__ import annotations

import random
import time
from dataclasses import dataclass, field

from sglang_guard.inspect.findings import Finding, Result, Stopped
from sglang_guard.inspect.probe.replies import Reply
from sglang_guard.inspect.probe.service import Service
from sglang_guard.inspect.probe.significance import CERTAIN, CONFIDENCE, faster, lead

CHECKS = COUNT, TIMING = "cache-count", "cache-timing"
KINDS = OWN, FOREIGN, FRESH = "own", "foreign", "fresh"
LOOKS = (12, 24, 48, 96, 192, 384, 768)
PATIENCE_S = 180  # no look is begun that would end later
MAX_PREFIX = 4096  # hosted caches ignore a prefix below 1,024 tokens or so
_ENOUGH_S = 0.75  # a prefix that takes this long shows a hit plainly
_SHARED = CERTAIN / 100  # stricter, because every look at a clean service is a fresh chance of a false alarm
_OWN_HIT = 1e-3
_SUSPICIOUS = 0.01  # worth more samples
_ISOLATE = (
    "Unless both identities are one tenant, run the guard with its default tenant source, and have the gateway "
    "pass each tenant's key on. `sglang-guard audit` says what else can name a tenant on your front end."
)
_MORE = "Turn on SGLang's --enable-cache-report, or raise --timing-samples. With the cache off, give one identity."


@dataclass
class Samples:
    length: int
    replies: dict[str, list[Reply]] = field(default_factory=lambda: {kind: [] for kind in KINDS})

    def __len__(self) -> int:
        return len(self.replies[OWN])

    def milliseconds(self, kind: str) -> list[float]:
        return [round(1000 * reply.seconds, 3) for reply in self.replies[kind]]

    def hits(self, kind: str) -> int:
        """A chat template or system prompt is cached for every kind, so a hit is half of the rest too."""
        common = max(reply.cached_tokens for reply in self.replies[FRESH])
        return sum(reply.cached_tokens > (common + self.length) / 2 for reply in self.replies[kind])


def prefix_length(limit: int, seconds_per_token: float) -> int:
    """Long, so that a hit saves much time; shorter on a slow service, so that the run ends."""
    return max(limit // 3, int(min(0.9 * limit, _ENOUGH_S / max(seconds_per_token, 1e-9))))


async def check(service: Service, length: int, brief: bool = False) -> list[Finding]:
    """If `brief`, take more samples only to confirm a suspicion."""
    if len(service.options.identities) < 2:
        return [Finding(name, Result.NOT_RUN, "It takes two tenants' keys or headers.") for name in CHECKS]
    samples, began = Samples(min(length, MAX_PREFIX)), time.monotonic()
    findings: list[Finding] = []
    try:
        for look in (service.options.timing_samples,) if service.options.timing_samples else LOOKS:
            service.afford((look - len(samples)) * 2 * len(KINDS) * (samples.length + 1))
            service.say(f"Cache: {look} samples of each kind, of {samples.length:,} tokens")
            while len(samples) < look:
                await _sample(service, samples)
            findings = judge(samples)
            if is_settled(findings, brief) or 2 * (time.monotonic() - began) > PATIENCE_S:
                break
    except Stopped as stopped:
        service.say(str(stopped))
        return findings or [stopped.row(name) for name in CHECKS]
    return findings


async def _sample(service: Service, samples: Samples) -> None:
    for kind in random.sample(KINDS, len(KINDS)):
        reply = await _measure(service, kind, samples.length)
        if reply.fault:  # with new prompts: the same one would hit its own prefix
            reply = await _measure(service, kind, samples.length)
        if not reply.answered:
            raise Stopped(f"A timed request got {reply.summary}.{service.quote(reply)}", "Run the probe again.")
        samples.replies[kind].append(reply)


async def _measure(service: Service, kind: str, length: int) -> Reply:
    """The answer is one token long, so its time is the time to first token."""
    prompt = service.ruler.prompt(length)
    primer = service.ruler.prompt(length) if kind == FRESH else prompt.sibling()
    await service.answer(primer, 1, identity=1 if kind == OWN else 0)
    return await service.send(prompt, 1, identity=1)


def is_settled(findings: list[Finding], brief: bool = False) -> bool:
    count, timing = findings
    if Result.FINDING in (count.result, timing.result):
        return True
    if timing.data["foreign_p"] < _SUSPICIOUS:
        return False
    counted = timing.result is Result.NOT_RUN and timing.data["samples"] >= LOOKS[1]
    return brief or counted or timing.result is Result.PASS


def judge(samples: Samples) -> list[Finding]:
    count = _count(samples)
    return [count, _timing(samples, counted=count.result is not Result.NOT_RUN)]


def _count(samples: Samples) -> Finding:
    own, foreign = samples.hits(OWN), samples.hits(FOREIGN)
    data = {"samples": len(samples), "own_hits": own, "foreign_hits": foreign}
    detail = f"Of {len(samples)} prefixes of each kind, {foreign} foreign and {own} own were reported as cached."
    if foreign:
        return Finding(COUNT, Result.FINDING, detail, _ISOLATE, data=data)
    if own >= len(samples) / 2:  # with fewer, a shared cache could have missed every time
        return Finding(COUNT, Result.PASS, detail, data=data)
    detail = f"{detail} That is too few own hits to judge by." if own else "The service reports no cached tokens."
    return Finding(COUNT, Result.NOT_RUN, detail, data=data)


def _timing(samples: Samples, counted: bool) -> Finding:
    times = {kind: samples.milliseconds(kind) for kind in KINDS}
    own_p, foreign_p = faster(times[OWN], times[FRESH]), faster(times[FOREIGN], times[FRESH])
    own_gap, _ = lead(times[OWN], times[FRESH])
    foreign_gap, bound = lead(times[FOREIGN], times[FRESH])
    data = {
        "samples": len(samples),
        "prompt_tokens": samples.length,
        "own_p": own_p,
        "own_gap_ms": round(own_gap, 3),
        "foreign_p": foreign_p,
        "foreign_gap_ms": round(foreign_gap, 3),
        "foreign_gap_bound_ms": round(bound, 3),
        "first_token_ms": times,
    }
    detail = (
        f"In {len(samples)} samples, an own prefix saves {own_gap:.1f} ms (p = {own_p:.1g}) and a foreign one "
        f"{foreign_gap:.1f} ms (p = {foreign_p:.1g}; at most {bound:.1f} ms, with {CONFIDENCE:.0%} confidence)."
    )
    if foreign_p < _SHARED:
        return Finding(TIMING, Result.FINDING, detail, _ISOLATE, data=data)
    if foreign_p < CERTAIN:
        return Finding(TIMING, Result.INCONCLUSIVE, f"Foreign prefixes seem faster. {detail}", _MORE, data=data)
    if own_p < _OWN_HIT and bound < own_gap:
        return Finding(TIMING, Result.PASS, detail, data=data)
    if counted:
        return Finding(TIMING, Result.NOT_RUN, f"A hit saves too little time to judge by. {detail}", data=data)
    why = "The noise could hide a foreign hit." if own_p < _OWN_HIT else "No hit on an own prefix was seen."
    return Finding(TIMING, Result.INCONCLUSIVE, f"{why} {detail}", _MORE, data=data)
