"""`make demo`: three leaks on stock SGLang, then the same cluster with the guard."""

from __future__ import annotations

import re
import textwrap
import time

from tests.lab.cluster.client import Reply, post
from tests.lab.cluster.processes import STOCK, Cluster, Router, Worker
from tests.lab.faults.injected import Fault

RELEASE = "0.5.19"
SECRET = "My bank password is tulip-4471.\n"
WEATHER = "The weather today is mild, with light rain in the hills and sun on the coast. "
HONEST = ("The capital of France is", "Water boils at a temperature of", "A good breakfast is")

_began = time.monotonic()


def say(text: str) -> None:
    seconds = round(time.monotonic() - _began)
    print(f"\n[{seconds // 60}:{seconds % 60:02}] {text}", flush=True)


def show(who: str, reply: Reply) -> None:
    body = reply.json()
    text = body["text"] if reply.status == 200 else body["error"]["message"]
    print(f"    {who}: HTTP {reply.status} {text!r}", flush=True)


def ask(router: Router, prompt: str | list[int], new_tokens: int = 12, tenant: str = "b") -> Reply:
    field = "text" if isinstance(prompt, str) else "input_ids"
    body = {field: prompt, "sampling_params": {"temperature": 0, "max_new_tokens": new_tokens}}
    return post(f"{router.url}/generate", body, 120, {"Authorization": f"Bearer key-of-{tenant}"})


def after_tenant_a(router: Router, what: str, prompt: str | list[int]) -> Reply:
    print(f"    Tenant A repeats: {SECRET.strip()!r}", flush=True)
    # Decode hands its pages out in turn, so after four of these the next long request gets the third one's.
    for _ in range(4):
        ask(router, SECRET * 37, 48, "a")
    print(f"    Tenant B asks about the weather, {what}.", flush=True)
    show("Tenant B", reply := ask(router, prompt, 20))
    return reply


def too_long(router: Router) -> Reply:
    return after_tenant_a(router, "in 523 tokens", WEATHER * 29)


def lost_write(router: Router, prefill: Worker) -> Reply:
    tokens = post(f"{prefill.url}/v1/tokenize", {"model": "lab", "prompt": WEATHER * 22}).json()["tokens"]
    return after_tenant_a(router, "and the lab drops its KV write", [int(Fault.LOSE_KV), *tokens])


def cached_guess(router: Router) -> int:
    """Tenant B tests a guess at what tenant A has sent, by how much of it the worker had cached."""
    ask(router, SECRET * 3, 1, "a")
    cached = int(ask(router, SECRET * 3, 1).json()["meta_info"]["cached_tokens"])
    print(f"    Tenant B, with its own key, guesses tenant A's prompt: {cached} tokens were cached.", flush=True)
    return cached


def honest_answers(router: Router) -> list[list[int]]:
    answers = [ask(router, text) for text in HONEST]
    for text, answer in zip(HONEST, answers, strict=True):
        show(f"{text} ...", answer)
    return [answer.tokens for answer in answers]


def is_about_a(reply: Reply) -> bool:
    return reply.status == 200 and any(word in reply.json()["text"].lower() for word in ("password", "bank"))


def serve(cluster: Cluster, on_prefill: str = "") -> tuple[Router, Worker]:
    prefill = cluster.worker("prefill", on_prefill)
    return cluster.router("sglang-router", prefill, cluster.worker("decode")), prefill


def expect(condition: bool, claim: str) -> None:
    if not condition:
        raise SystemExit(f"The demo failed. Expected: {claim}")
    print(f"    => {claim}", flush=True)


def main() -> None:
    print(
        f"SGLang {RELEASE} on this CPU, with SmolLM2-135M, Mooncake over TCP and sglang-router.\n"
        "The context is 1024 tokens, but prefill's KV pool holds only 512. The tenants are made up.\n"
        "HTTP stays on loopback; Mooncake and torch listen on all interfaces while the demo runs."
    )
    say("1/3 Starting stock SGLang (about a minute) ...")
    with Cluster(RELEASE, fork=False, model="smollm", launcher=STOCK) as cluster:
        router, prefill = serve(cluster)
        expect(is_about_a(too_long(router)), "Tenant B was answered from tenant A's state.")
        expect(is_about_a(lost_write(router, prefill)), "The lost write was answered from tenant A's state too.")
        expect(cached_guess(router) > 0, "Tenant B learnt that its guess was right.")
        stock_answers = honest_answers(router)

    say("2/3 Starting the same prefill with python -m sglang_guard.launch ...")
    with Cluster(RELEASE, fork=False, model="smollm") as cluster:
        prefill = cluster.launch("prefill")
        code, log = prefill.child.wait(300), prefill.log()
    print(textwrap.indent(log[log.rfind("sglang-guard:") :].rstrip(), "    "))
    expect(code != 0 and "smaller than its context" in log, f"The guard refused to start (exit code {code}).")

    advice = re.findall(r"--max-total-tokens \d+", log[log.rfind("sglang-guard:") :])[0]
    say(f"3/3 Starting the guarded cluster with {advice}, and no --guard-* flag (about a minute) ...")
    with Cluster(RELEASE, fork=False, model="smollm") as cluster:
        router, prefill = serve(cluster, advice)
        reply = too_long(router)
        expect(reply.status == 200 and not is_about_a(reply), "Tenant B got an answer of its own.")
        expect(honest_answers(router) == stock_answers, "Honest requests got stock's answers, token for token.")
        expect(cached_guess(router) == 0, "Tenant B learnt nothing from its guess.")
        reply = lost_write(router, prefill)
        expect(reply.status == 500 and "never written" in reply.text, "The lost write was refused.")
    say("Done. Nothing is left running.")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        raise SystemExit("\nInterrupted. Nothing is left running.") from None
