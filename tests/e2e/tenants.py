"""Made-up tenants, their files, and what every server with public prefixes must pass."""

import hmac
import json
import secrets

import requests

from tests.lab.cluster.client import busy, eventually, greedy, post, prompt, together

SECRET = "made-up-secret-0123456789abcdef-0123456789"
SIGNING_KEY = "made-up-signing-key-0123456789abcdef-0123"
PUBLIC = prompt(100, "public")
LONGER = PUBLIC + prompt(70, "longer")
TEXT = "You answer questions about rivers, briefly and in plain words. " * 5
SYSTEM = {"role": "system", "content": "You answer questions about mountains, and cite a map for each. " * 5}


def files(folder, public=True):
    """The flags for a secret and, if asked, a public prefix of each kind."""
    (folder / "secret").write_text(f"{SECRET}\n")
    prefixes = {
        "ids.json": json.dumps(PUBLIC),
        "longer.json": json.dumps(LONGER),
        "text.txt": f"{TEXT}\n",
        "chat.json": json.dumps([SYSTEM]),
    }
    flags = f"--guard-tenant-secret-file {folder}/secret --enable-cache-report"
    for name, content in prefixes.items() if public else ():
        (folder / name).write_text(content)
        flags += f" --guard-public-prefix {folder}/{name}"
    return flags


def bearer(name=None):
    return {"Authorization": f"Bearer {name or secrets.token_hex(8)}"}


def signed(name, key=SIGNING_KEY):
    return f"{name}.{hmac.digest(key.encode(), name.encode(), 'sha256').hex()}"


def body_for(path, text):
    chat = {"model": "lab", "max_tokens": 2, "temperature": 0}
    messages = [{"role": "user", "content": text}]
    return {
        "/generate": {"text": text, "sampling_params": {"max_new_tokens": 2, "temperature": 0}},
        "/v1/completions": {**chat, "prompt": text},
        "/v1/chat/completions": {**chat, "messages": messages},
        "/v1/messages": {**chat, "messages": messages},
        "/v1/responses": {"model": "lab", "input": text, "max_output_tokens": 16},
    }[path]


def cached_in(answer):
    if isinstance(answer, list):
        return [cached_in(item) for item in answer]
    if "meta_info" in answer:
        return answer["meta_info"]["cached_tokens"]
    usage = answer["usage"]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    return details.get("cached_tokens") or usage.get("cache_read_input_tokens") or 0


def cached(server, body, headers, path="/generate"):
    reply = post(server.url + path, body, headers=headers)
    assert reply.status == 200, reply
    return cached_in(reply.json())


def status(worker):
    return requests.get(f"{worker.url}/guard/status").json()


def share_only_the_public_prefix(server, page, caller=bearer):
    one, other = caller(), caller()
    body = greedy(PUBLIC + prompt(93, secrets.token_hex()))
    cached(server, body, one)
    assert cached(server, body, one) == 192 // page * page
    assert cached(server, body, other) == len(PUBLIC) // page * page
    assert cached(server, body, other) == 192 // page * page


def churn(server, stock, workers, caller=bearer):
    """More tenants at once than the pool holds, with public parts of every length. SGLang checks its own books of
    pages and locks whenever it is idle, and exits if they are wrong."""
    starts = [PUBLIC, LONGER, LONGER[:140], PUBLIC[:50]]
    bodies = [greedy(start + prompt(tail, "churn"), 4) for start in starts for tail in (0, 1, 90)]
    expected = [post(f"{stock.url}/generate", body).tokens for body in bodies]

    def ask(body):
        return post(f"{server.url}/generate", body, 120, caller()).tokens

    assert together(ask, bodies * 2, at_once=6) == expected * 2
    assert eventually(lambda: not any(map(busy, workers)), 20)
    for worker in workers:
        assert requests.get(f"{worker.url}/health_generate").ok
