"""After an ownership finding: the shortest prompt that leaks, and so the cap that a gateway should set."""

from __future__ import annotations

from collections.abc import Callable

from sglang_guard.inspect.findings import Finding, Result, Stopped
from sglang_guard.inspect.probe import ownership
from sglang_guard.inspect.probe.ownership import Pair, Trials
from sglang_guard.inspect.probe.service import Service
from sglang_guard.inspect.probe.window import midpoint

CHECK = "leak-start"
ODDS = 50  # that a length leaks, or that it does not, before the search moves on
PAIRS, MAX_PAIRS = 2, 12  # at one length: at a time, and in all
_AUDIT = "`sglang-guard audit` on the workers"


async def check(service: Service, trials: Trials) -> Finding:
    """Bisect between the short prompts and the long ones of `trials`, with the check that tells them apart best."""

    def failures(pairs: list[Pair], fails: Callable[[Pair], bool]) -> int:
        return sum(map(fails, pairs))

    fails = max(trials.tests().values(), key=lambda test: failures(trials.long, test) - failures(trials.short, test))
    total, long, short = len(trials.long), failures(trials.long, fails), failures(trials.short, fails)
    if 2 * (long - short) < total or any(map(trials.has_stray_marker, trials.short)):
        detail = f"Prompts of {trials.control:,} tokens did not do clearly better, so no length is known to be safe."
        return Finding(CHECK, Result.NOTE, detail, f"Do not rely on a cap. Run {_AUDIT} now.")
    # Laplace's rule, so that neither rate is 0 or 1.
    leaking_rate, sound_rate = (long + 1) / (total + 2), (short + 1) / (total + 2)

    async def sound_pairs(length: int) -> list[Pair]:
        """Empty if it leaks. This is Wald's sequential test: send pairs until one rate explains them far better."""
        pairs: list[Pair] = []
        for number in range(MAX_PAIRS // PAIRS):
            pairs += await ownership.send_pairs(service, trials, length, number, long=PAIRS, short=0)
            failed = failures(pairs, fails)
            odds = (leaking_rate / sound_rate) ** failed
            odds *= ((1 - leaking_rate) / (1 - sound_rate)) ** (len(pairs) - failed)
            if odds <= 1 / ODDS:
                return pairs
            if odds >= ODDS:
                break
        return []  # also in doubt, which can only lower the cap

    low, high, sound, ended = trials.control, trials.length, trials.short, ""
    try:
        while length := midpoint(low, high):
            service.say(f"The leak starts between {low:,} and {high:,} tokens")
            if pairs := await sound_pairs(length):
                low, sound = length, pairs
            else:
                high = length
    except Stopped as stopped:
        ended = f" The search between them ended early. {stopped}"
    cap = min(pair.first.prompt_tokens or low for pair in sound)  # the service's own count, if it gives one
    leaking = cap + high - low
    return Finding(
        CHECK,
        Result.NOTE,
        f"Prompts of {leaking:,} tokens leak, and prompts of {cap:,} did not.{ended}",
        f"Refuse prompts of more than {cap:,} tokens at the gateway now. Then run {_AUDIT}.",
        data={"shortest_leak_tokens": leaking, "cap_tokens": cap},
    )
