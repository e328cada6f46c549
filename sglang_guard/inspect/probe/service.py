"""The only code that talks to the service: one URL, a budget, back-off, and few requests that end badly."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from tqdm import tqdm
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from sglang_guard import __version__
from sglang_guard.inspect import http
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
_SHORTEST_CREDENTIAL = 4  # to hide a header's value of "1" would garble the quote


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


class Service:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.model = options.model
        self.dialect = Dialect()
        self.ruler = Ruler(frame=200, per_word=2)  # generous, until it is measured
        self.tokens = self.requests = self._faults = 0
        self._client = http.Client()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._resume_at = 0.0
        self._bar = tqdm(total=options.budget, disable=None, leave=False, bar_format="{n:,} of {total:,} tokens{desc}")

    def close(self) -> None:
        self._closed.set()
        self._bar.close()
        self._client.close()

    def say(self, text: str) -> None:
        tqdm.write(printable(text), file=sys.stderr)

    def quote(self, *said: Reply) -> str:
        """The service's own words, to end a sentence with, if the operator asked for them."""
        texts = [reply.text for reply in said if reply.text and self.options.show_text]
        words = {word for identity in self.options.identities for value in identity.values() for word in value.split()}
        for word in sorted((word for word in words if len(word) >= _SHORTEST_CREDENTIAL), key=len, reverse=True):
            texts = [text.replace(word, "[key]") for text in texts]
        return "".join(f' It said: "{text[:_QUOTED]}"' for text in texts)

    def afford(self, tokens: int) -> None:
        if self.tokens + _HEADROOM * tokens > self.options.budget:
            raise Stopped(
                f"The next step takes {tokens:,} tokens, and {self.tokens:,} of {self.options.budget:,} are spent.",
                "Raise --budget. A run takes about 30 times the service's limit, and more if it finds something.",
            )

    def models(self) -> list[Any]:
        """The model cards, or none if the service does not list them."""
        try:
            response = self._exchange("models", None, 0, self.options.timeout)
        except http.NoReply as error:
            raise Stopped(f"The service gave {error}.", "Check the URL, and that the service is up.") from None
        cards = replies.dig(response.json(), "data") if response.status == 200 else None
        return cards if isinstance(cards, list) else []

    def send(self, prompt: Prompt, new_tokens: int, identity: int = 0, stream: bool = False, queued: int = 0) -> Reply:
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
        try:
            response = self._exchange("chat/completions", self._body(prompt, new_tokens, stream), identity, patience)
            reply = replies.parse(response.status, response.text, response.seconds)
        except http.NoReply as error:
            reply = Reply(fault=str(error))
        with self._lock:
            self._faults += bool(reply.fault)
            self.tokens += max(0, (reply.prompt_tokens or 0) - length)
            self._bar.set_description_str(f", {self.requests} requests", refresh=False)
            self._bar.update(self.tokens - self._bar.n)
        return reply

    def answer(self, prompt: Prompt, new_tokens: int, identity: int = 0, queued: int = 0) -> Reply:
        """A request that ought to be answered. After a fault it is sent once more."""
        reply = self.send(prompt, new_tokens, identity, queued=queued)
        if reply.fault:
            reply = self.send(prompt, new_tokens, identity, queued=queued)
        if not reply.answered:
            raise Stopped(
                f"A prompt of {self.ruler.tokens(prompt):,} tokens got {reply.summary}.{self.quote(reply)}",
                "If the workers' limits differ, `sglang-guard audit` shows it.",
            )
        return reply

    def answer_together(self, prompts: Sequence[Prompt], new_tokens: int, identity: int = 0) -> list[Reply]:
        queued = sum(map(self.ruler.tokens, prompts))
        pool = ThreadPoolExecutor(MAX_FAULTS + 1)
        try:
            return list(pool.map(lambda prompt: self.answer(prompt, new_tokens, identity, queued), prompts))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _body(self, prompt: Prompt, new_tokens: int, stream: bool) -> dict[str, Any]:
        body: dict[str, Any] = {"model": self.model, "messages": [{"role": "user", "content": prompt.text}]}
        body[self.dialect.length_field] = new_tokens
        body |= {"temperature": 0} if self.dialect.greedy else {}
        body |= {"logprobs": True} if self.dialect.logprobs else {}
        body |= {"stream": True} if stream else {}
        return body

    def _exchange(self, path: str, body: Any, identity: int, patience: float) -> http.Response:
        """Waits out each 429. With only one identity, that one is the second too."""
        identities = self.options.identities
        headers = {"user-agent": f"sglang-guard-probe/{__version__}", **identities[identity % len(identities)]}
        for pause in (*BACK_OFF_S, None):
            if self._closed.wait(max(0.0, self._resume_at - time.monotonic())):
                raise Stopped("The probe has ended.")
            response = self._client.request(f"{self.options.url}/{path}", patience, body, headers, MAX_BODY)
            if 300 <= response.status < 400:
                raise BadInput(
                    f"the service redirects (HTTP {response.status}), and the probe follows no redirect. "
                    "Give the final URL."
                )
            if response.status != 429:
                return response
            if pause is None or (wait := max(pause, _retry_after(response))) > MAX_WAIT_S:
                break
            self.say(f"HTTP 429: waiting {wait:.0f} s")
            self._resume_at = max(self._resume_at, time.monotonic() + wait)  # for every thread
        raise Stopped("The service keeps answering HTTP 429.", "Raise the key's rate limit, or try later.")


def _retry_after(response: http.Response) -> float:
    try:
        return Retry().parse_retry_after(response.headers.get("Retry-After", "0"))
    except (InvalidHeader, ValueError, OverflowError):
        return 0.0
