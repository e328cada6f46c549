"""`python -m sglang_guard.inspect.smoke ROUTER`: what `helm test` runs against a fleet, from inside its network."""

from __future__ import annotations

import argparse
import re
import secrets
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sglang_guard.inspect import client, discovery, fleet, protections
from sglang_guard.inspect.client import Client, Response
from sglang_guard.inspect.drill.leg import Answer, made_up_prompt
from sglang_guard.inspect.endpoint import Endpoint, read_key, read_keys
from sglang_guard.inspect.findings import BadInput, Finding, Result, Stopped, by_target, finish, printable
from sglang_guard.inspect.status import SALT, Status
from sglang_guard.inspect.worker import Worker

_CACHED_PROMPT_TOKENS = 1024  # several pages of any size in use
_NEW_TOKENS = 4
Outcome = tuple[Result, str]


@dataclass(frozen=True)
class Router:
    endpoint: Endpoint
    statuses: Sequence[Status]
    readers: Sequence[Worker]  # of prompts: prefill or ordinary
    signing_key: str

    async def send(self, prompt: list[int], tenant: str = "") -> Response:
        """By default as a tenant that has sent nothing yet."""
        headers, fields = self.statuses[0].naming(tenant or f"smoke-{secrets.token_hex(16)}", self.signing_key)
        fields["model"] = self.readers[0].args.get("served_model_name", "")  # smg needs it once it discovers workers
        body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": _NEW_TOKENS, "ignore_eos": True}, **fields}
        return await self.endpoint.send("/generate", body, headers)

    async def generate(self, prompt: list[int], tenant: str = "") -> Answer:
        if (reply := await self.send(prompt, tenant)).status != 200:
            raise Stopped(f"The router answered {reply.status}: {reply.text[:200]}")
        return Answer.of(reply)


async def generation(router: Router) -> Outcome:
    tokens = (await router.generate(made_up_prompt(16))).tokens
    return Result.PASS if tokens == _NEW_TOKENS else Result.FINDING, f"Asked for {_NEW_TOKENS} tokens, got {tokens}."


async def over_long(router: Router) -> Outcome:
    if any(worker.args.get("allow_auto_truncate") for worker in router.readers):
        return Result.NOT_RUN, "--allow-auto-truncate shortens such a prompt."
    if all(status.state("admission") == "active" for status in router.statuses):
        best = {status.role: status for status in sorted(router.statuses, key=lambda each: each.input_limit_tokens)}
        length, bound = min(status.input_limit_tokens for status in best.values()) + 1, "the fleet's input limit"
    else:  # a prompt between pool and context would then meet the fault itself
        length, bound = max(status.context_tokens for status in router.statuses) + 1, "the context"
    reply = await router.send(made_up_prompt(length))
    seen = f"A prompt of {length} tokens, one over {bound}, got {reply.status}"
    if reply.status != 400 or not re.search(f"{length} (input )?tokens", reply.text):
        return Result.FINDING, f"{seen} and no length error: {reply.text[:200]}"
    result, _ = await generation(router)
    return result, f"{seen}. The next request was {'' if result is Result.PASS else 'not '}served."


async def tenant_cache(router: Router) -> Outcome:
    if not (carrier := router.statuses[0].tenant_carrier):
        return Result.NOT_RUN, "These workers tell no tenants apart, so all clients share any prefix cache."
    if all(worker.args.get("disable_radix_cache") for worker in router.readers):
        return Result.NOT_RUN, "The prefix cache is off."
    shortest = min(status.input_limit_tokens for status in router.statuses)
    prompt, owner = made_up_prompt(min(_CACHED_PROMPT_TOKENS, shortest * 3 // 4)), f"smoke-{secrets.token_hex(16)}"
    # The router picks the cache. With more requests than caches, one sees the prompt twice.
    tries = range(1 + sum(worker.ranks for worker in router.readers))
    own = max([(await router.generate(prompt, owner)).cached for _ in tries])
    other = max([(await router.generate(prompt)).cached for _ in tries])
    seen = f"Of {len(prompt)} tokens, one made-up tenant found {own} of its own cached, and others {other}."
    if other and carrier == SALT and router.statuses[0].settings.tenant_source == "auto":
        # As behind a gateway with one key for all: no fault, if there is only one tenant.
        return Result.NOTE, f"{seen} Nobody can be told apart unless the router passes cache_salt on, as smg does."
    if not (own or other):
        return Result.INCONCLUSIVE, f"{seen} Does the router forward {carrier}, which names the tenant?"
    return Result.FINDING if other else Result.PASS, seen


async def discover(http: Client, options: argparse.Namespace) -> tuple[Router, list[Worker]]:
    """Raises Stopped unless each of the router's workers is guarded."""
    signing_key = read_keys(options.tenant_signing_key_file)[0] if options.tenant_signing_key_file else ""
    workers, rows = await discovery.find(http, [options.router], options, read_key(None, "API_KEY"))
    rows += [replace(protections.check("", worker), target=worker.name) for worker in workers if not worker.guard]
    for row in rows:
        if row.check != "router":
            raise Stopped(f"{row.target}: {'' if row.check else 'The guard: '}{row.detail}", row.remedy)
    statuses = [worker.guard for worker in workers if worker.guard]
    if not all(status.is_hooked for status in statuses):
        raise Stopped("A process of a worker has not confirmed its hooks.")
    if listed := fleet.differences(workers, lambda worker: worker.guard and worker.guard.settings.tenant_source):
        raise Stopped(f"The workers name tenants in different ways: {listed}.")
    readers = [worker for worker in workers if worker.role != "decode"]
    if not (rows and readers and readers[0].endpoint):
        raise Stopped("This is not a router that knows a prefill or an ordinary worker.")
    endpoint = replace(readers[0].endpoint, url=rows[0].target, gets_keys=True)
    return Router(endpoint, statuses, readers, signing_key), workers


def of_protections(workers: Sequence[Worker]) -> list[Finding]:
    """All that is asked for must be in effect. What is off by choice is left to the audit and the drill."""
    return [replace(protections.check("protections", each, may_be_off=True), target=each.name) for each in workers]


async def examine(http: Client, options: argparse.Namespace) -> list[Finding]:
    try:
        router, workers = await discover(http, options)
    except Stopped as stopped:
        return [Finding("workers", Result.FINDING, str(stopped), stopped.remedy)]
    rows = [Finding("workers", Result.PASS, f"Every worker is guarded. The router has {len(workers)}.")]
    rows += [*fleet.compare(workers), *protections.one_tenant("one tenant", workers)]
    for name, check in {"generation": generation, "over-long": over_long, "tenants": tenant_cache}.items():
        try:
            rows.append(Finding(name, *await check(router)))
        except Stopped as stopped:
            rows.append(Finding(name, Result.FINDING, str(stopped), stopped.remedy))
    return rows + of_protections(workers)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m sglang_guard.inspect.smoke",
        description="Check a guarded fleet through its router. The fleet's key may also be in $API_KEY.",
    )
    parser.add_argument("router", metavar="URL")
    parser.add_argument("--tenant-signing-key-file", metavar="FILE", help="as on the workers")
    discovery.add_options(parser, timeout=120)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    options = parse(argv)
    try:
        return finish("smoke", by_target(client.run(lambda http: examine(http, options))), json_output=False)
    except BadInput as failure:
        print(f"sglang-guard: {printable(failure)}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    raise SystemExit(main())
