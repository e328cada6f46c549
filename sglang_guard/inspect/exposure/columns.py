"""Which column of a table, or field of a JSON object, holds what."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

FLAGS = {"tokens": "--tokens-column", "id": "--id-column", "time": "--time-column", "status": "--status-column"}

# Best first. Letter case, spaces and punctuation do not count.
NAMES = {
    "tokens": "prompt_tokens input_tokens tokens_in tokens_prompt prompt_token_count input_token_count "
    "num_prompt_tokens num_input_tokens prompt_len prompt_length input_len input_length in_tokens request_tokens "
    "context_tokens",
    "id": "request_id req_id rid x_request_id id response_id completion_id generation_id log_id call_id trace_id uuid",
    "time": "timestamp request_time_utc start_time started_at created_at received_at requested_at request_received_ts "
    "request_created_at request_start_time time_iso8601 time_local datetime event_time time_generated time ts created "
    "date request_date request_time end_time",
    "status": "status_code http_status http_status_code response_code response_status response_status_code http_code "
    "status success outcome finish_reason",
    "output": "completion_tokens output_tokens tokens_out tokens_completion output_token_count generated_tokens "
    "candidates_token_count response_tokens",
    "date": "date day request_date",
    "cache_read": "cache_read_input_tokens",
    "cache_write": "cache_creation_input_tokens",
}
# These would also match user.id or tool.status, so they count only at the top, or under one of _PARENTS.
_GENERIC = frozenset(
    {"id", "uuid", "time", "ts", "timestamp", "datetime", "created", "createdat", "date", "day"}
    | {"status", "success", "outcome"}
)
_PARENTS = frozenset(
    {"request", "response", "metainfo", "http", "fields", "attributes", "jsonpayload", "source", "data"}
)


def _plain(name: str) -> str:
    return re.sub(r"\((utc|gmt|tokens|count|ms|s)\)|[\W_]utc\s*$|[\W_]", "", name.casefold())


_RANKS = {role: {_plain(name): rank for rank, name in enumerate(text.split())} for role, text in NAMES.items()}


def find(names: Sequence[str], chosen: Mapping[str, str]) -> dict[str, list[int]]:
    """By role, the places of the names that fit, best first. A nested field is named as in usage.prompt_tokens."""
    ranked: dict[str, list[tuple[int, int, int]]] = {}
    for place, name in enumerate(names):
        if len(name) > 200:
            continue
        whole, (*parents, last) = _plain(name), map(_plain, name.split("."))
        for role, ranks in _RANKS.items():
            if role in chosen:
                exact = name.strip() == chosen[role].strip()
                rank = 0 if exact else 1 if whole and whole == _plain(chosen[role]) else None
            elif whole in ranks:
                rank = ranks[whole]
            else:
                rank = None if last in _GENERIC and not _PARENTS.issuperset(parents) else ranks.get(last)
            if rank is not None:
                ranked.setdefault(role, []).append((rank, len(parents), place))
    found = {role: [place for *_, place in sorted(places)] for role, places in ranked.items()}
    # Anthropic's API leaves the cached part of a prompt out of input_tokens.
    if "tokens" in chosen or not ("tokens" in found and _plain(names[found["tokens"][0]]).endswith("inputtokens")):
        found = {role: places for role, places in found.items() if not role.startswith("cache_")}
    return found


def not_found(role: str, chosen: Mapping[str, str]) -> str:
    if role in chosen:
        return f"no column or field is named {chosen[role]!r}, as {FLAGS[role]} says"
    usual = ", ".join(NAMES[role].split()[:3])
    return f"no column or field has a name such as {usual}; name it with {FLAGS[role]}"
