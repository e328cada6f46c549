"""The probe's command line and URL."""

from __future__ import annotations

import argparse
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import requests

from sglang_guard.inspect import report_page
from sglang_guard.inspect.arguments import whole_number
from sglang_guard.inspect.findings import BadInput
from sglang_guard.inspect.probe import identities
from sglang_guard.inspect.probe.identities import HEADERS_VARIABLE, KEY_VARIABLES, Identity


@dataclass(frozen=True)
class Options:
    url: str  # up to and including /v1
    model: str = ""
    identities: tuple[Identity, ...] = field(default=({},), repr=False)
    limit: int | None = None
    budget: int = 5_000_000
    timeout: int = 60
    answer_tokens: int = 20
    timing_samples: int | None = None
    show_text: bool = False
    json: bool = False
    html: Path | None = None


def parser() -> argparse.ArgumentParser:
    command = argparse.ArgumentParser(
        prog="sglang-guard probe",
        description="Test a service that you run, or are authorised to test, through its OpenAI-compatible API: "
        "its real prompt limit, whether answers come from their own request, and whether tenants share a cache. "
        "Only made-up content is sent, and only to URL.",
        epilog=f"Keys also come from {' and '.join(KEY_VARIABLES)}, and headers from {HEADERS_VARIABLE}, one a line. "
        "Exit codes: 0 pass, 1 finding, 2 bad usage or input, 3 inconclusive.",
        allow_abbrev=False,
    )
    add = command.add_argument
    add("url", metavar="URL", help="the service, as http://HOST:PORT or https://HOST/v1")
    add("--model", metavar="NAME", default="", help="default: the only model that the service lists")
    add("--api-key", metavar="KEY", action="append", default=[], help="give two tenants' keys to test the cache")
    add("--api-key-file", metavar="FILE", action="append", default=[], help="a file with a key on each line")
    add(
        "--header",
        metavar="'NAME: VALUE'",
        action="append",
        default=[],
        help="send it with every request; give a name twice for two tenants' values",
    )
    add(
        "--limit",
        metavar="TOKENS",
        type=whole_number(256, 10**9),
        help="the limit that you advertise; default: /v1/models",
    )
    add("--budget", metavar="TOKENS", type=whole_number(1, 10**10), default=Options.budget, help="default: %(default)s")
    add(
        "--timeout",
        metavar="SECONDS",
        type=whole_number(1, 86400),
        default=Options.timeout,
        help="when a request counts as hung, plus 1 s per 1,000 tokens; default: %(default)s",
    )
    add(
        "--answer-tokens",
        metavar="N",
        type=whole_number(20, 10**5),
        default=Options.answer_tokens,
        help="raise it for a model that reasons before it answers; default: %(default)s",
    )
    add(
        "--timing-samples",
        metavar="N",
        type=whole_number(12, 2000),
        help="per kind of prefix; default: until it is clear",
    )
    add("--show-text", action="store_true", help="quote the service, which may reveal real customers' text")
    report_page.add_options(command)
    return command


def parse(argv: Sequence[str], environ: Mapping[str, str]) -> Options:
    arguments, unknown = parser().parse_known_args(argv)
    if unknown:  # argparse would print them, and one may be a key
        flags = [word.partition("=")[0] for word in unknown if word.startswith("--")]
        raise BadInput(
            f"unknown option {flags[0]}"
            if flags
            else "too many arguments; each key takes its own --api-key, and each header its own --header, in quotes"
        )
    given = vars(arguments)
    given["identities"] = identities.gather(
        given.pop("api_key"), given.pop("api_key_file"), given.pop("header"), environ
    )
    if not arguments.model.isprintable():
        raise BadInput("--model has a character that cannot be printed")
    report_page.check_writable(arguments.html)
    return Options(**{**given, "url": _base(arguments.url)})


def _base(url: str) -> str:
    """Errors do not repeat the URL, which may hold a credential."""
    url = url.strip()
    try:
        parts = urlsplit(url)
        requests.Request("GET", url).prepare()
        (parts.hostname or "").encode("idna")
        usable = parts.scheme in ("http", "https") and url.isprintable() and " " not in url and "\\" not in url
    except ValueError:
        usable = False
    if not usable:
        raise BadInput("URL must look like http://HOST:PORT or https://HOST/v1")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise BadInput("URL must have no user, query or fragment; give keys with --api-key")
    path = re.sub(r"/(chat/completions|completions|models)$", "", parts.path.rstrip("/"))
    return f"{parts.scheme}://{parts.netloc}{path}" + ("" if re.search(r"/v\d", path) else "/v1")
