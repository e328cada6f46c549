"""The probe's command line."""

from __future__ import annotations

import argparse
import re
from collections.abc import Mapping, Sequence
from urllib.parse import urlsplit

from sglang_guard.inspect import report_page
from sglang_guard.inspect.arguments import seconds, whole_number
from sglang_guard.inspect.endpoint import address
from sglang_guard.inspect.findings import BadInput
from sglang_guard.inspect.probe import identities


def parser() -> argparse.ArgumentParser:
    command = report_page.parser(
        "probe",
        "Test a service that you run, or are authorised to test, through its OpenAI-compatible API: "
        "its real prompt limit, whether answers come from their own request, and whether tenants share a cache. "
        "Only made-up content is sent, and only to URL.",
        identities.HELP,
    )
    add = command.add_argument
    add("url", metavar="URL", help="the service, as http://HOST:PORT or https://HOST/v1")
    add("--model", metavar="NAME", default="", help="default: the only model that the service lists")
    add("--api-key", metavar="KEY", action="append", default=[], help="give two tenants' keys to test the cache")
    add("--api-key-file", metavar="FILE", action="append", default=[], help="a file with a key on each line")
    identities.add_header_option(command)
    add("--limit", metavar="TOKENS", type=whole_number(256, 10**9), help="the advertised one; default: /v1/models")
    add("--budget", metavar="TOKENS", type=whole_number(1, 10**10), default=5_000_000, help="default: 5,000,000")
    add("--timeout", metavar="SECONDS", type=seconds, default=60, help="plus 1 s for each 1,000 tokens; default: 60")
    reasons = "raise it for a model that reasons before it answers; default: 20"
    add("--answer-tokens", metavar="N", type=whole_number(20, 10**5), default=20, help=reasons)
    add("--timing-samples", metavar="N", type=whole_number(12, 2000), help="of each kind; default: until it is clear")
    add("--show-text", action="store_true", help="quote the service, which may reveal real customers' text")
    return command


def parse(argv: Sequence[str], environ: Mapping[str, str]) -> argparse.Namespace:
    """The options, with `identities` in place of the keys and headers, and a `url` up to and including /v1."""
    options, unknown = parser().parse_known_args(argv)
    # argparse would print these, and one may be a key.
    if flags := [word.partition("=")[0] for word in unknown if word.startswith("--")]:
        raise BadInput(f"unknown option {flags[0]}")
    if unknown:
        raise BadInput("too many arguments; each key takes its own --api-key, and each header a --header, in quotes")
    if not options.model.isprintable():
        raise BadInput("--model has a character that cannot be printed")
    options.identities = identities.gather(options.api_key, options.api_key_file, options.header, environ)
    if not (url := address(options.url)).startswith("http"):
        raise BadInput("the URL must begin with http:// or https://")
    options.url = url if re.search(r"/v\d", urlsplit(url).path) else f"{url}/v1"
    return options
