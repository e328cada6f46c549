"""`python -m sglang_guard.inspect.smoke ROUTER`: what `helm test` runs against a fleet, from inside its network."""

from __future__ import annotations

import argparse
import hmac
import json
import random
import secrets
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import requests

from sglang_guard.inspect.findings import Finding, Result, finish, printable
from sglang_guard.inspect.ready import Caller, Failure, json_object

_CACHED_PROMPT_TOKENS = 1024  # several pages of any size in use
_NEW_TOKENS = 4
_MAX_KEY_FILE_BYTES = 4096
Outcome = tuple[Result, str]


@dataclass(frozen=True)
class Fleet:
    caller: Caller
    router: str
    statuses: Sequence[dict[str, Any]]
    flags: Sequence[dict[str, Any]]  # of the workers that read prompts: prefill or ordinary
    new_tenant: Callable[[], dict[str, str]]  # the headers of a tenant that has sent nothing yet

    def input_limit(self) -> int:
        """The longest prompt that some route through the fleet can serve."""
        roles = {status["role"] for status in self.statuses}
        return int(min(max(s["input_limit_tokens"] for s in self.statuses if s["role"] == role) for role in roles))

    def send(self, prompt: list[int], tenant: dict[str, str]) -> requests.Response:
        body = {
            "model": self.flags[0]["served_model_name"],  # smg needs it once it discovers its workers
            "input_ids": prompt,
            "sampling_params": {"max_new_tokens": _NEW_TOKENS, "ignore_eos": True},
        }
        return self.caller.call(f"{self.router}/generate", body, tenant)

    def generate(self, prompt: list[int], tenant: dict[str, str]) -> dict[str, Any]:
        return dict(json_object(self.send(prompt, tenant)).get("meta_info") or {})


def _prompt(length: int) -> list[int]:
    return random.choices(range(1000, 5000), k=length)  # ordinary words in any vocabulary


def discover(caller: Caller, router: str, signing_key: bytes | None) -> Fleet:
    """The router's workers. Fails unless each is guarded."""
    listed = caller.read(f"{router}/workers").get("workers") or []
    urls = sorted({worker["url"].partition("@")[0] for worker in listed})  # --dp-aware appends a rank
    if not urls:
        raise Failure("the router knows no worker yet")
    statuses = {url: caller.guard_status(url) for url in urls}
    sources = {status["settings"]["tenant_source"] for status in statuses.values()}
    if len(sources) > 1:
        raise Failure(f"the workers name tenants in different ways: {', '.join(sorted(sources))}")
    source = sources.pop()
    flags = [caller.read(f"{url}/server_info") for url in urls if statuses[url]["role"] != "decode"]
    if not flags:
        raise Failure("the router knows only decode workers")
    return Fleet(caller, router, list(statuses.values()), flags, lambda: _new_tenant(source, signing_key))


def _new_tenant(source: str, signing_key: bytes | None) -> dict[str, str]:
    name = f"smoke-{secrets.token_hex(16)}"
    if source == "authorization":
        return {"Authorization": f"Bearer {name}"}
    if source == "none":
        return {}
    signature = f".{hmac.digest(signing_key, name.encode(), 'sha256').hex()}" if signing_key else ""
    return {source.removeprefix("header:"): name + signature}


def read_signing_key(path: str) -> bytes:
    """The file's first key. The workers accept each."""
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_KEY_FILE_BYTES)
        return data.decode(json.detect_encoding(data)).strip().splitlines()[0].strip().encode()
    except OSError as error:
        raise Failure(f"cannot read {path}: {error.strerror}") from None
    except (UnicodeError, IndexError):
        raise Failure(f"{path} holds no key as UTF-8 text") from None


def generation(fleet: Fleet) -> Outcome:
    tokens = fleet.generate(_prompt(16), fleet.new_tenant()).get("completion_tokens")
    return Result.PASS if tokens == _NEW_TOKENS else Result.FINDING, f"Asked for {_NEW_TOKENS} tokens, got {tokens}."


def over_long(fleet: Fleet) -> Outcome:
    if any(flags.get("allow_auto_truncate") for flags in fleet.flags):
        return Result.NOT_RUN, "--allow-auto-truncate shortens such a prompt."
    if all(status["enforcing"]["admission"] for status in fleet.statuses):
        length, bound = fleet.input_limit() + 1, "the fleet's input limit"
    else:  # a prompt between pool and context would then meet the fault itself
        length, bound = max(status["context_tokens"] for status in fleet.statuses) + 1, "the context"
    response = fleet.send(_prompt(length), fleet.new_tenant())
    seen = f"A prompt of {length} tokens, one over {bound}, got {response.status_code}"
    if response.status_code != 400 or f"{length} tokens" not in response.text:
        return Result.FINDING, f"{seen} and no length error: {response.text[:200]}"
    result, _ = generation(fleet)
    return result, f"{seen}. The next request was {'' if result is Result.PASS else 'not '}served."


def tenant_cache(fleet: Fleet) -> Outcome:
    if not fleet.new_tenant():
        return Result.NOT_RUN, "No tenant source is set, so all clients share the prefix cache."
    if all(flags.get("disable_radix_cache") for flags in fleet.flags):
        return Result.NOT_RUN, "The prefix cache is off."
    shortest = min(status["input_limit_tokens"] for status in fleet.statuses)
    prompt, owner = _prompt(min(_CACHED_PROMPT_TOKENS, shortest * 3 // 4)), fleet.new_tenant()

    def cached(tenant: dict[str, str]) -> int:
        return int(fleet.generate(prompt, tenant).get("cached_tokens") or 0)

    # The router picks the cache, and no process has two. With more requests than processes, one sees the prompt twice.
    tries = range(1 + sum(len(status["processes"]) for status in fleet.statuses if status["role"] != "decode"))
    own = max(cached(owner) for _ in tries)
    other = max(cached(fleet.new_tenant()) for _ in tries)
    seen = f"Of {len(prompt)} tokens, their sender found {own} cached and other tenants {other}."
    if other:
        return Result.FINDING, seen
    if not own:
        return Result.INCONCLUSIVE, f"{seen} Does the router forward the header that names the tenant?"
    return Result.PASS, seen


def examine(caller: Caller, router: str, signing_key: bytes | None) -> list[Finding]:
    try:
        fleet = discover(caller, router, signing_key)
    except Failure as failure:
        return [Finding("workers", Result.FINDING, str(failure))]
    findings = [Finding("workers", Result.PASS, f"Every worker is guarded. The router has {len(fleet.statuses)}.")]
    if observing := sorted({check for s in fleet.statuses for check, on in s["enforcing"].items() if not on}):
        findings.append(Finding("mode", Result.NOTE, f"These checks only observe: {', '.join(observing)}."))
    for name, check in {"generation": generation, "over-long": over_long, "tenants": tenant_cache}.items():
        try:
            findings.append(Finding(name, *check(fleet)))
        except Failure as failure:
            findings.append(Finding(name, Result.FINDING, str(failure)))
    return findings


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m sglang_guard.inspect.smoke",
        description="Check a guarded fleet through its router. The fleet's key, if any, is read from $API_KEY.",
    )
    parser.add_argument("router", metavar="URL")
    parser.add_argument("--tenant-signing-key-file", dest="key_file", metavar="FILE", help="as on the workers")
    arguments = parser.parse_args(argv)
    try:
        caller = Caller(timeout=120)
        signing_key = read_signing_key(arguments.key_file) if arguments.key_file else None
    except Failure as failure:
        print(f"sglang-guard: {printable(failure)}", file=sys.stderr)
        return 2
    return finish("smoke", examine(caller, arguments.router.rstrip("/"), signing_key), json_output=False)


if __name__ == "__main__":
    raise SystemExit(main())
