"""The kernels' property tests. Each seed gives one case, on which a kernel must equal the reference.

The unit tests and `python -m sglang_guard.kv.check` both run these. A trial raises SelfTestFailed. The first seeds take
the layouts listed here, which lie at the edges of words, blocks and tiles, and later seeds take random ones.
"""

import random

import numpy as np

from sglang_guard.kv import ledger_trial
from sglang_guard.kv.layout import Buffer
from sglang_guard.kv.self_test import Scratch

_PAGES = 6
_BYTE_EDGES = [
    *([Buffer(grain, 2048 + grain), Buffer(0, 3 * grain)] for grain in (16, 8, 4, 2, 1)),
    [Buffer(1, 16)],
    [Buffer(0, 16)] * 33,
    [Buffer(0, 34_000), Buffer(0, 48)],
]
_MARK_EDGES = [  # in pages of four tokens
    *([Buffer(grain, 4 * (128 + grain), 4, 16 + grain), Buffer(0, 4 * (8 + grain), 4, 8)] for grain in (8, 4, 2, 1)),
    [Buffer(0, 4 * 2048, 4)] * 9,
    [Buffer(0, 20_000), Buffer(0, 48)],
    [Buffer(0, 4 * 12_288, 4, 4096), Buffer(4, 4 * 16_388, 4, 16_384)],
    [Buffer(0, 16, 4), Buffer(0, 4, 4), Buffer(0, 128, 2)],
]


def digest(seed: int, device: str, triton: bool) -> None:
    dice, scratch = _any_layout(seed, device, triton)
    counts = [dice.randint(1, 3), *dice.choices(range(3), k=dice.randrange(3))]
    spans = [np.array(dice.choices(range(_PAGES), k=count), dice.choice(("i4", "i8"))) for count in counts]
    scratch.compare_digest([(pages, dice.getrandbits(dice.choice((3, 62)))) for pages in spans])


def scrub(seed: int, device: str, triton: bool) -> None:
    dice, scratch = _any_layout(seed, device, triton)
    scratch.compare_scrub(np.array(dice.choices(range(_PAGES), k=dice.randint(1, 3))))


def marks(seed: int, device: str, triton: bool) -> None:
    dice = random.Random(seed)
    spans: list[tuple[list[int], int | None]]
    if seed < len(_MARK_EDGES):
        buffers, page_size, spans = _MARK_EDGES[seed], 4, [([_PAGES - 1, 2], 7), ([], 0), ([0], None), ([3], 1)]
    else:
        grain, page_size, buffers, spans = dice.choice((8, 4, 2, 1)), dice.choice((1, 2, 3, 4, 16)), [], []
        for _ in range(dice.randint(1, 5)):
            rows = dice.choice((page_size, dice.randint(1, page_size)))
            row_bytes = grain * dice.randint(1, dice.choice((40, 700)) // grain)
            step = dice.choice((64, dice.randrange(8, 25, grain), dice.randrange(8, 300, grain)))
            buffers.append(Buffer(dice.randrange(0, 64, grain), rows * row_bytes, rows, step))
        free = dice.sample(range(_PAGES), _PAGES)
        for count in (dice.randint(1, 2), *dice.choices(range(3), k=dice.randrange(3))):
            tokens = max(count * page_size - dice.randrange(page_size), 0)
            spans.append(([free.pop() for _ in range(count)], dice.choice((tokens, None))))
    scratch = Scratch(buffers, _PAGES, page_size, device, triton, seed)
    scratch.compare_marks([(np.array(pages, "i4"), tokens) for pages, tokens in spans])


def ledger(seed: int, device: str, triton: bool) -> None:
    """Every eighth seed has rows so long that several of Triton's programs share one."""
    ledger_trial.run(seed, device, triton, longest=1200 if seed % 8 == 7 else 12)


def _any_layout(seed: int, device: str, triton: bool) -> tuple[random.Random, Scratch]:
    """Addresses and sizes are multiples of one grain. A page is tiny, about one block, or up to three blocks."""
    dice = random.Random(seed)
    grain = dice.choice((16, 8, 4, 2, 1))
    bounds = dice.choices(((1, 40), (2048 // grain - 2, 2048 // grain + 2), (1, 5000 // grain)), k=dice.randint(1, 4))
    buffers = [Buffer(dice.randrange(0, 64, grain), grain * dice.randint(*each)) for each in bounds]
    return dice, Scratch(_BYTE_EDGES[seed] if seed < len(_BYTE_EDGES) else buffers, _PAGES, 1, device, triton, seed)
