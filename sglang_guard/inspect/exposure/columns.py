"""Which column of a table, or field of a JSON object, holds what."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence

from sglang_guard.inspect.envelopes import MAX_NAME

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
    "total": "total_tokens tokens_total total_token_count",
    "date": "date day request_date",
}
# These would also match user.id or tool.status, so they count only at the top, or under one of _PARENTS.
_GENERIC = frozenset(
    {"id", "uuid", "time", "ts", "timestamp", "datetime", "created", "createdat", "date", "day"}
    | {"status", "success", "outcome"}
)
_PARENTS = frozenset(
    {"request", "response", "metainfo", "http", "fields", "attributes", "jsonpayload", "source", "data", "result"}
)
# Counts of the prompt's cached part. Prices and the like have such words too.
_CACHED = re.compile(
    r"(?!.*(?:cost|price|rate|ratio|miss|uncached|output|audio|ephemeral))(?=.*cache).*token(?:s|count)"
)
_CACHE_WRITE = re.compile("write|creation")


@functools.lru_cache(2**12)
def _plain(name: str) -> str:
    return re.sub(r"\((utc|gmt|tokens|count|ms|s)\)|[\W_]utc\s*$|[\W_]", "", name.casefold())


_RANKS = {role: {_plain(name): rank for rank, name in enumerate(text.split())} for role, text in NAMES.items()}


@functools.lru_cache(2**12)
def _roles(name: str) -> list[tuple[str, int]]:
    """Each role that a name fits, with its rank there."""
    whole, (*parents, last) = _plain(name), map(_plain, name.split("."))
    if _CACHED.fullmatch(whole):
        return [("cache_write" if _CACHE_WRITE.search(whole) else "cache_read", 0)]
    last = "" if last in _GENERIC and not _PARENTS.issuperset(parents) else last
    ranked = [(role, ranks.get(whole, ranks.get(last))) for role, ranks in _RANKS.items()]
    return [(role, rank) for role, rank in ranked if rank is not None]


def named(names: Sequence[str], wanted: str) -> list[int]:
    """The places of the columns that the user means: by exact name, else in any spelling, else by a name's end."""
    wanted = wanted.strip()
    usable = [(place, name.strip()) for place, name in enumerate(names) if len(name) <= MAX_NAME]
    return (
        [place for place, name in usable if name == wanted]
        or [place for place, name in usable if _plain(name) == _plain(wanted) != ""]
        or [place for place, name in usable if name.casefold().endswith(f".{wanted.casefold()}")]
    )


def find(names: Sequence[str], chosen: Mapping[str, str]) -> dict[str, list[int]]:
    """By role, the places of the names that fit, best first. A nested field is named as in usage.prompt_tokens."""
    ranked: dict[str, list[tuple[int, int, int]]] = {}
    for place, name in enumerate(names):
        for role, rank in _roles(name) if len(name) <= MAX_NAME else ():
            ranked.setdefault(role, []).append((rank, name.count("."), place))
    found = {role: [place for *_, place in sorted(places)] for role, places in ranked.items()}
    found |= {role: named(names, name) for role, name in chosen.items()}
    if "tokens" in chosen:  # the user has said what the length is: one column, or a sum as in a+b
        found |= {"total": [], "cache_read": [], "cache_write": []}
        if not found["tokens"]:
            first, *others = (named(names, part)[:1] for part in chosen["tokens"].split("+"))
            found |= {"tokens": first if all(others) else [], "added": [place for at in others for place in at]}
    return {role: places for role, places in found.items() if places}


def includes_cached(prompt: str, cached: str) -> bool | None:
    """Whether a column of prompt tokens counts those of a cache column, where the names tell whose format it is."""
    prompt, cached = _plain(prompt), _plain(cached)
    if re.search("cache(read|creation|write)inputtoken", cached):  # Anthropic's and Bedrock's; LiteLLM adds them up
        return not re.search("inputtoken(s|count)$", prompt)
    # OpenAI's, SGLang's, DeepSeek's and Gemini's
    return True if re.search("(?<!input)cachedtokens$|cachehittokens$|cachedcontenttokencount$", cached) else None


def not_found(role: str, chosen: Mapping[str, str]) -> str:
    if role in chosen:
        return f"no column or field is named {chosen[role]!r}, as {FLAGS[role]} says"
    usual = ", ".join(NAMES[role].split()[:3])
    return f"no column or field has a name such as {usual}; name it with {FLAGS[role]}"
