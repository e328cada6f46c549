"""The bootstrap rooms of `sglang-guard drill`. Every process of a worker knows a drill by its room.

A router draws each room at random, so a tenant cannot choose one, and 1 in 2**39 looks like a drill's. Such a request
is checked and refused like any other. Only the counter differs.
"""

import secrets

# Results in sglang_guard_drill_handoffs_total, besides decode's verdicts:
WITHHELD = "withheld"  # on prefill: it left out a page
UNWRITTEN = "write_check"  # on decode: the receipt was good, and the write check found a mark

NAME = "sglang-guard-drill-"  # begins the ids of a drill's requests, and the names of its tenants

_OWN_BITS = 24
_PATTERN = 0x44_5249_4C4C  # "DRILL"


def fresh() -> int:
    return _PATTERN << _OWN_BITS | secrets.randbits(_OWN_BITS)


def is_drill(room: object) -> bool:
    return isinstance(room, int) and room >> _OWN_BITS == _PATTERN


def fresh_name() -> str:
    return NAME + secrets.token_hex(8)
