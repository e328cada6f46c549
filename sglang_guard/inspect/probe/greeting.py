"""The first few requests: which model, which fields, which identities, and how the service counts tokens."""

from __future__ import annotations

import re

from sglang_guard.inspect.client import at, count
from sglang_guard.inspect.findings import BadInput, Stopped
from sglang_guard.inspect.probe.prompts import PLAIN, Prompt, Ruler
from sglang_guard.inspect.probe.replies import Reply
from sglang_guard.inspect.probe.service import Dialect, Service

# Two, because a router may answer a request for one token without its decode worker.
FEW_TOKENS = 2
_DIALECTS = (
    Dialect(),
    Dialect(logprobs=False),
    Dialect("max_completion_tokens", logprobs=False),
    Dialect("max_completion_tokens", greedy=False, logprobs=False),
)
_LIMIT_FIELDS = ("max_input_tokens", "max_model_len", "context_length", "context_window", "max_context_length")
_CHECK_KEY = "Check the key, and whether the service needs a --header."
_HINTS = {401: _CHECK_KEY, 403: _CHECK_KEY, 404: "Check the URL and --model."}


async def greet(service: Service) -> int | None:
    """Set the service's model, dialect and ruler. Returns the advertised limit."""
    cards = {name: card for card in await service.models() if isinstance(name := at(card, "id"), str)}
    if not service.model and len(cards) > 1:
        names = ", ".join(name[:80] for name in list(cards)[:5])
        raise BadInput(f"the service lists {len(cards)} models, such as {names}; choose one with --model")
    service.model = service.model or next(iter(cards), "default")

    for service.dialect in _DIALECTS:
        short = await service.send(Prompt.of(len(PLAIN)), FEW_TOKENS)
        if short.status not in (400, 422):
            break
    _expect_answer(service, short, "A short request")
    longer = await service.send(Prompt.of(2 * len(PLAIN)), FEW_TOKENS, identity=1)
    _expect_answer(service, longer, "The second identity" if len(service.options.identities) > 1 else "A short request")
    service.ruler = Ruler.through(short.prompt_tokens, longer.prompt_tokens)

    limits = (count(at(cards.get(service.model), name)) for name in _LIMIT_FIELDS)
    return service.options.limit or next(filter(None, limits), None)


def _expect_answer(service: Service, reply: Reply, subject: str) -> None:
    if reply.answered:
        return
    said = service.quote(reply) or (" --show-text shows the reply." if reply.text else "")
    if reply.refused:
        hint = _HINTS.get(reply.status, "Check --model, and that it is a chat model.")
        if re.search("tenant|header|credential", reply.text, re.IGNORECASE):
            hint = "The service wants to know who is calling: check --api-key and --header."
        raise BadInput(f"{subject} got {reply.summary}. {hint}{said}")
    raise Stopped(f"{subject} got {reply.summary}.{said}", "Check the URL, and that the service is healthy.")
