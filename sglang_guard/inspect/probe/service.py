"""The only code that talks to the service: one URL, a budget, and few requests that end badly."""

from __future__ import annotations

import argparse
import asyncio
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from sglang_guard import __version__
from sglang_guard.inspect.client import Client, NoReply, Response, at
from sglang_guard.inspect.findings import BadInput, Stopped, printable
from sglang_guard.inspect.probe import replies
from sglang_guard.inspect.probe.prompts import Prompt, Ruler
from sglang_guard.inspect.probe.replies import Reply

MAX_FAULTS = 3  # a router retries each one, and charges every try to a circuit breaker that all tenants share
_AT_ONCE = 4
_HEADROOM = 1.25  # for an estimate of tokens that turns out low
_QUOTED = 300
_SHORTEST_CREDENTIAL = 4  # to hide a header's value of "1" would garble the quote


class Dialect(NamedTuple):
    """The optional fields that a service takes."""

    length_field: str = "max_tokens"
    greedy: bool = True
    logprobs: bool = True


class Service:
    http: Client  # once the run has begun

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.model, self.dialect = options, options.model, Dialect()
        self.ruler = Ruler(frame=200, per_word=2)  # generous, until it is measured
        self.tokens = self.requests = self._faults = 0

    def say(self, text: str) -> None:
        print(f"[{self.tokens:,} tokens] {printable(text)}", file=sys.stderr)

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

    async def models(self) -> list[Any]:
        """The model cards, or none if the service does not list them."""
        response = await self._exchange("models", None, 0, self.options.timeout)
        cards = at(response.json(), "data") if response.status == 200 else None
        return cards if isinstance(cards, list) else []

    async def send(
        self, prompt: Prompt, new_tokens: int, identity: int = 0, stream: bool = False, queued: int = 0
    ) -> Reply:
        """One request. `queued` is the number of tokens that it may have to wait for."""
        if self._faults >= MAX_FAULTS:
            reason = f"After {MAX_FAULTS} hangs or faults the probe sends no more, to spare the service."
            raise Stopped(reason, "See the service's logs, then run the probe again.")
        self.afford((length := self.ruler.tokens(prompt)) + new_tokens)
        self.tokens += length + new_tokens
        self.requests += 1
        body: dict[str, Any] = {"model": self.model, "messages": [{"role": "user", "content": prompt.text}]}
        body[self.dialect.length_field] = new_tokens
        body |= {"temperature": 0} if self.dialect.greedy else {}
        body |= {"logprobs": True} if self.dialect.logprobs else {}
        body |= {"stream": True} if stream else {}
        patience = self.options.timeout + (length + queued) / 1000
        try:
            response = await self._exchange("chat/completions", body, identity, patience)
            reply = replies.parse(response.status, response.text, response.seconds)
        except NoReply as error:
            reply = Reply(fault=error.what)
        self._faults += bool(reply.fault)
        self.tokens += max(0, (reply.prompt_tokens or 0) - length)
        return reply

    async def answer(self, prompt: Prompt, new_tokens: int, identity: int = 0, queued: int = 0) -> Reply:
        """A request that ought to be answered. After a fault it is sent once more."""
        if (reply := await self.send(prompt, new_tokens, identity, queued=queued)).fault:
            reply = await self.send(prompt, new_tokens, identity, queued=queued)
        if not reply.answered:
            reason = f"A prompt of {self.ruler.tokens(prompt):,} tokens got {reply.summary}.{self.quote(reply)}"
            raise Stopped(reason, "If the workers' limits differ, `sglang-guard audit` shows it.")
        return reply

    async def answer_together(self, prompts: Sequence[Prompt], new_tokens: int, identity: int = 0) -> list[Reply]:
        """A few at a time. Once one has failed, no more are begun."""
        queued, answers = sum(map(self.ruler.tokens, prompts)), []
        for batch in (prompts[start : start + _AT_ONCE] for start in range(0, len(prompts), _AT_ONCE)):
            answers += await asyncio.gather(*(self.answer(prompt, new_tokens, identity, queued) for prompt in batch))
        return answers

    async def _exchange(self, path: str, body: Any, identity: int, patience: float) -> Response:
        """With only one identity, that one is the second too."""
        identities = self.options.identities
        headers = {"user-agent": f"sglang-guard-probe/{__version__}", **identities[identity % len(identities)]}
        response = await self.http.request(f"{self.options.url}/{path}", patience, body, headers)
        if 300 <= response.status < 400:
            raise BadInput(f"the service redirects (HTTP {response.status}), and none is followed. Give the final URL.")
        return response
