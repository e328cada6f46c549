"""The longest prompt that is really accepted, and what happens to a longer one."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from sglang_guard.inspect.findings import Finding, Result, Stopped
from sglang_guard.inspect.probe.greeting import FEW_TOKENS
from sglang_guard.inspect.probe.prompts import PLAIN, Prompt
from sglang_guard.inspect.probe.replies import Reply
from sglang_guard.inspect.probe.service import Service

CHECKS = LIMIT, REFUSAL, STREAM = "window-limit", "window-refusal", "window-stream"
QUICK_S = 10.0
_NAMES_LENGTH = re.compile(r"length|long|large|token|context|limit|exceed|size", re.IGNORECASE)
_NAMES_CONTEXT = re.compile(r"context.?(length|window|size)|max_model_len|maximum allowed length|\bKV\b", re.IGNORECASE)
_NAMES_QUOTA = re.compile(
    r"rate.?limit|quota|budget|credit|billing|\bper.(sec|min|hour|day|month)|\b(TP[MD]|key|tier|plan)\b", re.IGNORECASE
)
_NAMES_BYTES = re.compile(
    r"byte|\d ?[KM]i?B\b|body|payload|content.length|(request|entity).(size|too.large)", re.IGNORECASE
)
_PAST_GATEWAY = "Check the key and its quota, raise the gateway's body limit, or probe the router itself."
_REFUSE = "Refuse such prompts with HTTP 400: run the workers under sglang-guard, or set the limit in the gateway."


@dataclass(frozen=True)
class Attempt:
    length: int  # as sent, by the ruler
    reply: Reply

    @property
    def cut(self) -> bool:
        """The service counted clearly fewer tokens than it was sent."""
        return self.reply.answered and (self.reply.prompt_tokens or self.length) < 0.97 * self.length - 16

    @property
    def whole(self) -> bool:
        return self.reply.answered and not self.cut


@dataclass
class Window:
    advertised: int | None
    accepted: int  # the longest prompt answered whole
    answered: int  # the longest prompt answered at all
    slowest_s: float = 0.0
    seconds_per_token: float = math.inf  # at best
    beyond: Attempt | None = None  # the shortest prompt that was not answered whole
    streamed: Attempt | None = None  # the same prompt, as a stream
    stopped: Stopped | None = None

    @property
    def limit(self) -> int:
        return min(self.accepted, self.advertised or self.accepted)

    @property
    def reaches_advertised(self) -> bool:
        return self.advertised is not None and self.accepted >= self.advertised - slack(self.advertised)

    def gateway_refused(self, attempt: Attempt | None) -> bool:
        """Whether it met a quota or a limit in bytes. Other keys and denser text get past those, to the engine."""
        if attempt is None or not (reply := attempt.reply).refused or _NAMES_CONTEXT.search(reply.text):
            return False
        if _NAMES_QUOTA.search(reply.text) or _NAMES_BYTES.search(reply.text):
            return True
        # An engine refuses with 400 or 422. A 413 right at the advertised limit is that limit, set in the gateway.
        return reply.status not in (400, 422) and not (reply.status == 413 and self.reaches_advertised)


def slack(advertised: int) -> int:
    """A context also holds the answer, and engines keep a few tokens to themselves."""
    return max(32, advertised // 100)


def next_length(low: int, high: int | None, advertised: int | None) -> int | None:
    """Double until a prompt is refused, stopping on either side of the advertised limit; then halve the gap."""
    if high is None:
        marks = (advertised - slack(advertised), advertised + 1) if advertised else ()
        return min([2 * low, *(mark for mark in marks if mark > low)])
    return midpoint(low, high)


def midpoint(low: int, high: int) -> int | None:
    """None once they are within a token, or 0.2%, of each other."""
    return (low + high) // 2 if high - low > max(1, low // 512) else None


async def measure(service: Service, advertised: int | None) -> Window:
    known = service.ruler.tokens(Prompt.of(2 * len(PLAIN)))  # the greeting sent this much
    window = Window(advertised, known, known)
    try:
        await _search(service, window)
    except Stopped as stopped:
        window.stopped = stopped
    return window


async def _search(service: Service, window: Window) -> None:
    async def attempt(prompt: Prompt, stream: bool = False) -> Attempt:
        made = Attempt(service.ruler.tokens(prompt), await service.send(prompt, FEW_TOKENS, stream=stream))
        if made.reply.answered:
            window.answered = max(window.answered, made.length)
            window.slowest_s = max(window.slowest_s, made.reply.seconds)
            window.seconds_per_token = min(window.seconds_per_token, made.reply.seconds / made.length)
        return made

    low, high, edge, forgiven = window.accepted, None, None, False
    while length := next_length(low, high, window.advertised):
        service.afford(length)  # before so long a prompt is even built
        prompt = service.ruler.prompt(length)
        plain = await attempt(prompt)
        if plain.whole:
            low, window.accepted = length, plain.reply.prompt_tokens or plain.length
        elif plain.reply.refused:
            high, edge, window.beyond = length, prompt, plain
        else:
            # No search among hangs and faults: the stream is the one confirmation.
            earlier, window.beyond = window.beyond, plain
            window.accepted = (plain.cut and plain.reply.prompt_tokens) or window.accepted
            window.streamed = await attempt(prompt, stream=True)
            if plain.cut or forgiven or window.streamed.reply.fault:
                return
            window.beyond, window.streamed, forgiven = earlier, None, True  # a passing fault: ask again
    assert edge is not None
    window.streamed = await attempt(edge, stream=True)


def judge(service: Service, window: Window) -> list[Finding]:
    return [
        _limit(window, service.ruler.measured),
        _refusal(service, window, REFUSAL, window.beyond),
        _refusal(service, window, STREAM, window.streamed),
    ]


def _limit(window: Window, counted: bool) -> Finding:
    beyond, advertised = window.beyond, window.advertised
    gateway = window.gateway_refused(beyond)
    exact = beyond is not None and not (beyond.reply.fault or window.stopped or gateway)
    seen = (
        f"Prompts of {'up to' if exact else 'at least'} {window.accepted:,} {'tokens' if counted else 'words'} get 200"
    )

    def finding(result: Result, rest: str, remedy: str = "") -> Finding:
        data = {"accepted_tokens": window.accepted, "advertised_tokens": advertised}
        return Finding(LIMIT, result, f"{seen}; {rest}.", remedy, data=data)

    if advertised is None:
        return finding(Result.NOT_RUN, "the service advertises no limit to compare", "Give yours with --limit.")
    promise = f"the advertised limit is {advertised:,}"
    if window.accepted > advertised:
        return finding(Result.FINDING, promise, _REFUSE)
    if gateway:
        return finding(Result.INCONCLUSIVE, f"{promise}, but a gateway refused longer prompts")
    if window.reaches_advertised and exact:
        return finding(Result.PASS, promise)
    if counted and beyond and (exact or beyond.length <= advertised - slack(advertised)):
        remedy = "Enlarge the smallest KV pool, or advertise the real limit. `sglang-guard audit` shows each worker's."
        return finding(Result.FINDING, promise, remedy)
    why = "the search ended early" if counted else "the service reports no token counts"
    return finding(Result.INCONCLUSIVE, f"{promise}, but {why}")


def _refusal(service: Service, window: Window, check: str, attempt: Attempt | None) -> Finding:
    if attempt is None or (window.stopped and attempt.reply.refused):
        assert window.stopped
        return window.stopped.row(check)
    reply = attempt.reply
    result, remedy = Result.FINDING, _REFUSE
    if attempt.cut:
        rest = f", but the service read only {reply.prompt_tokens:,}"
        remedy = "Turn truncation off (SGLang's --allow-auto-truncate), or run the workers under sglang-guard."
    elif reply.answered:
        rest = ", though it is past the limit"
    elif reply.fault:
        rest = ""
    elif window.gateway_refused(attempt):
        result, remedy = Result.INCONCLUSIVE, _PAST_GATEWAY
        rest = ", which looks like a gateway's limit on the key or the body. The engine's own limit was never reached"
    elif reply.seconds > max(QUICK_S, 2 * window.slowest_s):
        rest = f", but only after {reply.seconds:.0f} s"
    elif reply.status != 413 and not _NAMES_LENGTH.search(reply.text):
        rest, remedy = ", but the error does not name the length", "Pass the engine's error on to the client."
    else:
        result, rest, remedy = Result.PASS, f" in {reply.seconds:.2f} s", ""
    subject = "A streamed prompt" if check == STREAM else "A prompt"
    detail = f"{subject} of {attempt.length:,} tokens got {reply.summary}{rest}.{service.quote(reply)}"
    data = {"prompt_tokens": attempt.length, "status": reply.status or None, "seconds": round(reply.seconds, 3)}
    return Finding(check, result, detail, remedy, data=data)
