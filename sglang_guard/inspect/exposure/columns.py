"""Which column of a table, or field of a JSON object, holds what."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Mapping, Sequence, Sized
from typing import NamedTuple

from sglang_guard.inspect.envelopes import MAX_NAME
from sglang_guard.inspect.exposure.question import Question
from sglang_guard.inspect.findings import BadInput

MAX_COLUMNS = 100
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
_GENERIC = re.compile("id|uuid|time|ts|timestamp|datetime|created|createdat|date|day|status|success|outcome")
_PARENTS = re.compile("request|response|metainfo|http|fields|attributes|jsonpayload|source|data|result|usage|metrics")
_TOKENS = "tokens|token(count|num|len|usage)|toks?$"
_NO_PROMPT = (
    "cost|price|usd|rate(?!d)|(?<!gene)ratio|max|limit|remaining|ids$|persec|output|completion|reasoning|thought"
)
_COUNTED = "miss|uncached|details(?!cache)|ephemeral"  # a part of another column
_REQUESTS = "(num|numberof|n|total|sum|count|successful|api|model)*((request|call|invocation)(s|s?count|s?total)|count)"
# For the names that NAMES does not have. The first pattern that fits decides.
_PATTERNS = {
    "unused": f"(?=.*({_TOKENS})).*({_NO_PROMPT}|{_COUNTED})|.*request(s|count)$",
    "cache_write": f"(?=.*cache)(?=.*({_TOKENS})).*(write|creat)|.*cache(writes?|creation)(input)?$",
    "cache_read": f"(?=.*cache).*({_TOKENS})|.*cache(reads?|hits?|d)(input|prompt)?$",
    "unknown": f".*({_TOKENS})",  # may be a part of the prompt
}


class Column(NamedTuple):
    role: str  # a key of NAMES or _PATTERNS; `requests` or `added`; or `field:` and a name from the question
    rank: tuple[int, ...]  # the lowest is the best
    name: str  # blank for one that a reader made


@functools.lru_cache(2**12)
def _plain(name: str) -> str:
    return re.sub(r"\((utc|gmt|count|ms|s)\)|[\W_]utc\s*$|[\W_]", "", name.casefold())


_RANKS = {role: {_plain(name): rank for rank, name in enumerate(text.split())} for role, text in NAMES.items()}


@functools.lru_cache(2**12)
def _roles(name: str) -> dict[str, int]:
    """Each role that a name fits, with its rank there."""
    whole, (*parents, last) = _plain(name), map(_plain, name.split("."))
    at_top = all(map(_PARENTS.fullmatch, parents))
    if at_top and re.fullmatch(_REQUESTS, last):
        return {"requests": 0}
    spellings = [last] if at_top or not _GENERIC.fullmatch(last) else []
    spellings += [_plain(name.casefold().replace("(tokens)", "")), whole]
    spellings = [] if "cache" in whole and "token" in whole else spellings
    known = {role: ranks[word] for role, ranks in _RANKS.items() for word in spellings if word in ranks}
    return known or next(({role: 0} for role, fits in _PATTERNS.items() if re.match(fits, whole)), {})


def named(names: Sequence[str], wanted: str) -> list[int]:
    """The places of the columns that the user means: by exact name, else in any spelling, else by a name's end."""
    wanted = wanted.strip()
    usable = [(place, name.strip()) for place, name in enumerate(names) if len(name) <= MAX_NAME]
    return (
        [place for place, name in usable if name == wanted]
        or [place for place, name in usable if _plain(name) == _plain(wanted) != ""]
        or [place for place, name in usable if name.casefold().endswith(f".{wanted.casefold()}")]
    )


def find(names: Sequence[str], question: Question) -> dict[Column, int]:
    """The place of each column that matters. A nested field is named as in usage.prompt_tokens."""
    chosen = {role: named(names, name) for role, name in question.chosen.items()}
    if chosen.get("tokens") == []:  # a sum, as in a+b
        first, *others = (named(names, part)[:1] for part in question.chosen["tokens"].split("+"))
        chosen |= {"tokens": first, "added": [place for (place,) in others]} if first and all(others) else {}
    length = [*chosen.get("tokens", ()), *chosen.get("added", ())]
    chosen |= {f"field:{name}": named(names, name) for name in question.fields}
    fits = [(role, 0, place) for role, places in chosen.items() for place in places]
    for place, name in enumerate(names):
        for role, rank in _roles(name).items() if len(name) <= MAX_NAME and place not in length else ():
            if "tokens" in chosen and role in ("tokens", "total", "cache_read", "cache_write", "unknown"):
                fits.append(("unused", 0, place))  # the user has said what the length is
            elif role not in chosen:
                fits.append((role, rank, place))
    found, copies = {}, Counter[tuple[str, str]]()
    for role, rank, place in fits:
        copies[role, name := names[place].strip()] += 1
        found[Column(role, (rank, name.count("."), copies[role, name]), name)] = place
    return found


def check_number(found: Sized, file: str) -> None:
    if len(found) > MAX_COLUMNS:
        raise BadInput(f"{file} has more than the limit of {MAX_COLUMNS} columns of counts, ids, times and statuses")


def has_tokens(found: Mapping[Column, int]) -> bool:
    return any(column.role == "tokens" for column in found)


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
