"""The only code that talks to the service: one URL, a budget, back-off, and few requests that end badly."""

from __future__ import annotations

import json
import os
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from http.cookiejar import DefaultCookiePolicy
from typing import Any, NamedTuple

import requests
from tqdm import tqdm
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from sglang_guard import __version__
from sglang_guard.inspect.findings import BadInput, printable
from sglang_guard.inspect.probe import replies
from sglang_guard.inspect.probe.options import Options
from sglang_guard.inspect.probe.prompts import Prompt, Ruler
from sglang_guard.inspect.probe.replies import Reply

MAX_FAULTS = 3  # a router retries each one, and charges every try to a circuit breaker that all tenants share
MAX_BODY = 16 << 20
BACK_OFF_S = (1, 2, 4, 8, 16, 32)
MAX_WAIT_S = 120
_HEADROOM = 1.25  # for an estimate of tokens that turns out low
_QUOTED = 300


class Stopped(Exception):
    """A check cannot go on."""

    def __init__(self, reason: str, remedy: str = "") -> None:
        super().__init__(reason)
        self.remedy = remedy


class Dialect(NamedTuple):
    """The optional fields that a service takes."""

    length_field: str = "max_tokens"
    greedy: bool = True
    logprobs: bool = True


class _Session(requests.Session):
    def __init__(self) -> None:
        super().__init__()
        self.trust_env = False  # no proxy, and no credentials from ~/.netrc
        self.verify = (bundle := os.environ.get("REQUESTS_CA_BUNDLE")) or True
        if bundle and not os.path.exists(bundle):
            raise BadInput(f"REQUESTS_CA_BUNDLE names {bundle}, which does not exist")
        self.cookies.set_policy(DefaultCookiePolicy(allowed_domains=()))  # a cookie would link the two keys
        self.headers["User-Agent"] = f"sglang-guard-probe/{__version__}"

    def get_redirect_target(self, resp: requests.Response) -> None:
        """None, so that a redirect's target is not even parsed."""


class Service:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.model = options.model
        self.dialect = Dialect()
        self.ruler = Ruler(frame=200, per_word=2)  # generous, until it is measured
        self.tokens = self.requests = self._faults = 0
        self._session = _Session()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._resume_at = 0.0
        self._bar = tqdm(total=options.budget, disable=None, leave=False, bar_format="{n:,} of {total:,} tokens{desc}")

    def close(self) -> None:
        self._closed.set()
        self._bar.close()
        self._session.close()

    def say(self, text: str) -> None:
        tqdm.write(printable(text), file=sys.stderr)

    def quote(self, *said: Reply) -> str:
        """The service's own words, to end a sentence with, if the operator asked for them."""
        texts = [reply.text for reply in said if reply.text and self.options.show_text]
        for key in sorted(self.options.keys, key=len, reverse=True):
            texts = [text.replace(key, "[key]") for text in texts]
        return "".join(f' It said: "{text[:_QUOTED]}"' for text in texts)

    def afford(self, tokens: int) -> None:
        if self.tokens + _HEADROOM * tokens > self.options.budget:
            raise Stopped(
                f"The next step takes {tokens:,} tokens, and {self.tokens:,} of {self.options.budget:,} are spent.",
                "Raise --budget. A run takes about 30 times the service's limit, and more if it finds something.",
            )

    def models(self) -> list[Any]:
        """The model cards, or none if the service does not list them."""
        outcome = self._exchange("GET", "models", None, 0, self.options.timeout)
        if isinstance(outcome, Reply):
            raise Stopped(f"The service gave {outcome.fault}.", "Check the URL, and that the service is up.")
        cards = replies.dig(replies.load(outcome[1]), "data") if outcome[0] == 200 else None
        return cards if isinstance(cards, list) else []

    def send(self, prompt: Prompt, new_tokens: int, key: int = 0, stream: bool = False, queued: int = 0) -> Reply:
        """One request. `queued` is the number of tokens that it may have to wait for."""
        length = self.ruler.tokens(prompt)
        with self._lock:
            if self._faults >= MAX_FAULTS:
                raise Stopped(
                    f"After {MAX_FAULTS} hangs or faults the probe sends no more, to spare the service.",
                    "See the service's logs, then run the probe again.",
                )
            self.afford(length + new_tokens)
            self.tokens += length + new_tokens
            self.requests += 1
        patience = self.options.timeout + (length + queued) / 1000
        outcome = self._exchange("POST", "chat/completions", self._body(prompt, new_tokens, stream), key, patience)
        reply = outcome if isinstance(outcome, Reply) else replies.parse(*outcome)
        with self._lock:
            self._faults += bool(reply.fault)
            self.tokens += max(0, (reply.prompt_tokens or 0) - length)
            self._bar.set_description_str(f", {self.requests} requests", refresh=False)
            self._bar.update(self.tokens - self._bar.n)
        return reply

    def answer(self, prompt: Prompt, new_tokens: int, key: int = 0, queued: int = 0) -> Reply:
        """A request that ought to be answered. After a fault it is sent once more."""
        reply = self.send(prompt, new_tokens, key, queued=queued)
        if reply.fault:
            reply = self.send(prompt, new_tokens, key, queued=queued)
        if not reply.answered:
            raise Stopped(
                f"A prompt of {self.ruler.tokens(prompt):,} tokens got {reply.summary}.{self.quote(reply)}",
                "If the workers' limits differ, `sglang-guard audit` shows it.",
            )
        return reply

    def answer_together(self, prompts: Sequence[Prompt], new_tokens: int, key: int = 0) -> list[Reply]:
        queued = sum(map(self.ruler.tokens, prompts))
        pool = ThreadPoolExecutor(MAX_FAULTS + 1)
        try:
            return list(pool.map(lambda prompt: self.answer(prompt, new_tokens, key, queued), prompts))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _body(self, prompt: Prompt, new_tokens: int, stream: bool) -> bytes:
        body: dict[str, Any] = {"model": self.model, "messages": [{"role": "user", "content": prompt.text}]}
        body[self.dialect.length_field] = new_tokens
        body |= {"temperature": 0} if self.dialect.greedy else {}
        body |= {"logprobs": True} if self.dialect.logprobs else {}
        body |= {"stream": True} if stream else {}
        return json.dumps(body).encode()

    def _exchange(
        self, method: str, path: str, body: bytes | None, key: int, patience: float
    ) -> tuple[int, bytes, float] | Reply:
        """The status, body and seconds; or a Reply that says why there are none."""
        headers = {"Content-Type": "application/json"} if body else {}
        if keys := self.options.keys:
            headers["Authorization"] = f"Bearer {keys[key % len(keys)]}"
        for pause in (*BACK_OFF_S, None):
            if self._closed.wait(max(0.0, self._resume_at - time.monotonic())):
                raise Stopped("The probe has ended.")
            began = time.monotonic()
            try:
                with self._session.request(
                    method, f"{self.options.url}/{path}", data=body, headers=headers, timeout=patience, stream=True
                ) as response:
                    content = bytearray()
                    for chunk in response.iter_content(4096):
                        content += chunk
                        if len(content) > MAX_BODY:
                            return Reply(fault=f"a reply of over {MAX_BODY >> 20} MiB")
                        if time.monotonic() - began > patience:
                            raise requests.Timeout
            except requests.exceptions.SSLError:
                return Reply(fault="a TLS error (REQUESTS_CA_BUNDLE names a private CA)")
            except OSError:  # includes every error of requests
                hung = time.monotonic() - began >= patience
                return Reply(fault=f"no whole reply in {patience:.0f} s" if hung else "a failed or broken connection")
            if 300 <= response.status_code < 400:
                raise BadInput(
                    f"the service redirects (HTTP {response.status_code}), and the probe follows no redirect. "
                    "Give the final URL."
                )
            if response.status_code != 429:
                return response.status_code, bytes(content), time.monotonic() - began
            if pause is None or (wait := max(pause, _retry_after(response))) > MAX_WAIT_S:
                break
            self.say(f"HTTP 429: waiting {wait:.0f} s")
            self._resume_at = max(self._resume_at, time.monotonic() + wait)  # for every thread
        raise Stopped("The service keeps answering HTTP 429.", "Raise the key's rate limit, or try later.")


def _retry_after(response: requests.Response) -> float:
    try:
        return Retry().parse_retry_after(response.headers.get("Retry-After", "0"))
    except (InvalidHeader, ValueError, OverflowError):
        return 0.0
