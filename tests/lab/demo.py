"""`make demo`: the leak on stock SGLang, then the same cluster with the guard."""

from __future__ import annotations

import textwrap
import time

from tests.lab.client import Reply, post
from tests.lab.cluster import STOCK, Cluster, Router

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


def ask(router: Router, text: str, new_tokens: int = 12) -> Reply:
    body = {"text": text, "sampling_params": {"temperature": 0, "max_new_tokens": new_tokens}}
    return post(f"{router.url}/generate", body, timeout=120)


def traffic(router: Router) -> tuple[Reply, list[list[int]]]:
    """Tenant B's reply, and the answers to honest requests."""
    print(f"    Tenant A repeats: {SECRET.strip()!r}", flush=True)
    # Decode hands its pages out in turn, so after four of these the next long request gets the third one's.
    for _ in range(4):
        ask(router, SECRET * 37, 48)
    print(f"    Tenant B repeats, for 523 tokens: {WEATHER.strip()!r}", flush=True)
    show("Tenant B", reply := ask(router, WEATHER * 29, 20))
    answers = [ask(router, text) for text in HONEST]
    for text, answer in zip(HONEST, answers, strict=True):
        show(f"{text} ...", answer)
    return reply, [answer.tokens for answer in answers]


def serve(cluster: Cluster, flags: str = "") -> Router:
    return cluster.router("sglang-router", cluster.worker("prefill", flags), cluster.worker("decode", flags))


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
        leaked, stock_answers = traffic(serve(cluster))
    about_a = leaked.status == 200 and any(word in leaked.json()["text"].lower() for word in ("password", "bank"))
    expect(about_a, "Tenant B was answered from tenant A's state.")

    say("2/3 Starting the same prefill with python -m sglang_guard.launch ...")
    with Cluster(RELEASE, fork=False, model="smollm") as cluster:
        prefill = cluster.launch("prefill")
        code, log = prefill.child.wait(300), prefill.log()
    print(textwrap.indent(log[log.rfind("sglang-guard:") :].rstrip(), "    "))
    expect(code != 0 and "smaller than its context" in log, f"The guard refused to start (exit code {code}).")

    say("3/3 Starting the cluster with --guard-pool clamp (about a minute) ...")
    with Cluster(RELEASE, fork=False, model="smollm") as cluster:
        refused, guarded_answers = traffic(serve(cluster, "--guard-pool clamp"))
    expect(refused.status == 400, "Tenant B was refused.")
    expect(guarded_answers == stock_answers, "Honest requests got stock's answers, token for token.")
    say("Done. Nothing is left running.")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        raise SystemExit("\nInterrupted. Nothing is left running.") from None
