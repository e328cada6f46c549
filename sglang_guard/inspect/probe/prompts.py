"""Made-up prompts of a chosen length, without the service's tokenizer."""

from __future__ import annotations

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


# One token each in the usual vocabularies. Where they are not, every pass through the list still costs the same.
PLAIN = _words(
    "table window river garden paper stone green small quiet morning letter road house chair field light "
    "glass floor bridge street yellow slow warm round book door wall hill lake tree box line "
    "town room clock map blue long open early cloud grass roof path corner simple wide soft "
    "page desk bag key ring north south spring winter evening village market island forest white brown"
)
# What the neighbours write about. No word is in PLAIN or in the question.
TOPICS = (
    _words("doctor hospital patient nurse medicine surgery fever disease blood therapy clinic vaccine"),
    _words("football coach player league goal stadium tennis soccer tournament athlete baseball racing"),
    _words("planet rocket galaxy orbit moon telescope comet satellite solar gravity asteroid lunar"),
    _words("butter flour oven recipe sugar garlic onion sauce cheese bread soup pepper"),
)
_QUESTION = "\n\nThe secret code is {}. What is the secret code?"
_random = random.SystemRandom()  # a prompt of an earlier run may still be cached


@dataclass(frozen=True)
class Prompt:
    """Filler, then a marker and a question about it. The marker comes last, where length does not dim it."""

    filler: tuple[str, ...]
    marker: str

    @classmethod
    def of(cls, words: int, vocabulary: Sequence[str] = PLAIN) -> Prompt:
        shuffle = random.Random(_random.getrandbits(128))
        filler: list[str] = []
        while len(filler) < words:
            filler += shuffle.sample(vocabulary, len(vocabulary))
        return cls(tuple(filler[:words]), _marker())

    def sibling(self) -> Prompt:
        """The same filler with another marker: a hit for a prefix cache, a miss for a cache of whole answers."""
        return Prompt(self.filler, _marker())

    @property
    def text(self) -> str:
        return " ".join(("Notes:", *self.filler)) + _QUESTION.format(self.marker)


def _marker() -> str:
    return f"{_random.choice(PLAIN)}-{_random.randrange(10**5, 10**6)}"


def markers_in(text: str) -> set[str]:
    return set(re.findall(rf"(?:{'|'.join(PLAIN)})-\d{{6}}", text.lower()))


def is_about_a_topic(text: str) -> bool:
    words = set(re.findall(r"[a-z]+", text.lower()))
    return any(words.intersection(topic) for topic in TOPICS)


@dataclass(frozen=True)
class Ruler:
    """Turns words of filler into the service's tokens, and back."""

    frame: float  # the chat template and the question
    per_word: float
    measured: bool = False

    @classmethod
    def through(cls, one_pass: int | None, two_passes: int | None) -> Ruler:
        """From the counts that the service gave for one and two passes through PLAIN. Without them, a lower bound."""
        if one_pass is None or two_passes is None or two_passes - one_pass < len(PLAIN) / 2:
            return cls(len(Prompt.of(0).text.split()), 1.0)
        return cls(max(0, 2 * one_pass - two_passes), (two_passes - one_pass) / len(PLAIN), measured=True)

    def tokens(self, prompt: Prompt) -> int:
        return round(self.frame + self.per_word * len(prompt.filler))

    def prompt(self, tokens: int, vocabulary: Sequence[str] = PLAIN) -> Prompt:
        return Prompt.of(max(1, round((tokens - self.frame) / self.per_word)), vocabulary)
