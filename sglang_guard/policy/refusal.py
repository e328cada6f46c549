"""A refusal, and every cause for which the guard makes one.

What a tenant can repeat at will is a 400, and a fault of the fleet is a 5xx. Routers retry a 5xx and charge it to both
workers' circuit breakers, and they turn most other 4xx into 500. With any other rule one tenant could shut out the
rest. A faulty hand-off is thus a 500 where stock gives a wrong 200, and a router that keeps choosing the same prefill,
as smg's cache_aware does, ends up opening decode's breaker too.
"""

from __future__ import annotations

import enum
from typing import Any

from sglang_guard.config import Check

_HANDOFF = "KV hand-off refused:"


class Cause(enum.Enum):
    """A cause has a label for metrics and the log, the check whose mode applies, a status and a message.

    An empty message means that SGLang or the caller supplies the words.
    """

    TOO_LONG = "too_long", "admission", 400, ""
    PROMPT_OUTGROWS_WINDOW = "too_long", "admission", 400, "The prompt exceeds the sliding window's pool."
    OUTPUT_OUTGROWS_WINDOW = "too_long", "admission", 400, "Requested token count exceeds the sliding window's pool."
    ENGINE_REJECTED = "engine_rejected", "admission", 400, ""
    ABORTED = "engine_rejected", "admission", 500, "This request was aborted."
    INVALID_REQUEST = "invalid_request", "admission", 400, ""
    EMPTY_PROMPT = "invalid_request", "admission", 400, "The prompt is empty."
    NO_PRIORITIES = (
        *("invalid_request", "admission", 400),
        "Using priority is disabled for this server. Please send a new request without a priority.",
    )
    NO_SUCH_RANK = "invalid_request", "admission", 400, "disagg_prefill_dp_rank names no rank of the prefill worker."
    DEAD_END = (
        *("invalid_request", "admission", 400),
        "No token satisfies this request's grammar, minimum number of tokens and logit_bias together.",
    )
    UNPAIRED = (
        *("unpaired", "admission", 400),
        "A disaggregated request needs a bootstrap_host, a valid bootstrap_port and a bootstrap_room from 1 to "
        "2**63 - 1. Send it through the router.",
    )
    UNPAIRED_SESSION = "unpaired", "admission", 400, "This SGLang release cannot disaggregate sessions."
    DUPLICATE_ROOM = "duplicate_room", "admission", 400, "This bootstrap_room is already in use."
    PARALLEL_SAMPLING = (
        *("parallel_sampling", "admission", 400),
        "Parallel sampling (n > 1) is not supported under PD disaggregation; send n separate requests instead.",
    )
    PEER_REFUSED = "peer_refused", "admission", 400, ""
    NO_TENANT = "no_tenant", "admission", 400, ""
    BAD_TENANT_SIGNATURE = "bad_tenant_signature", "admission", 400, ""
    HELD_LIMIT = "held_limit", "admission", 503, "Too many KV pages are held for this request's prefill worker."
    ADMISSION_ERROR = "guard_error", "admission", 500, "The admission check failed."
    SKIP_TRANSFER = "skip", "skip", 400, "This bootstrap_host is reserved for the server's own health checks."
    PREFIX_OUTGROWS_PROMPT = (
        *("count_mismatch", "receipt", 400),
        "Decode already holds more tokens than prefill's prompt has.",
    )

    COUNT_MISMATCH = (
        *("count_mismatch", "receipt", 400),
        f"{_HANDOFF} prefill sent another number of tokens than decode reserved.",
    )
    CHECKSUM_MISMATCH = "checksum_mismatch", "receipt", 500, f"{_HANDOFF} prefill computed a different prompt."
    # A session's history differs between the legs by design, so its tenant can repeat this mismatch.
    SESSION_MISMATCH = "checksum_mismatch", "receipt", 400, f"{_HANDOFF} prefill computed a different prompt."
    MISSING_RECEIPT = "missing_receipt", "receipt", 500, f"{_HANDOFF} prefill sent no receipt."
    OTHER_FORMAT = (
        *("other_format", "receipt", 500),
        f"{_HANDOFF} prefill's version of the guard has another format, so it counts as unguarded.",
    )
    WEIGHTS_MISMATCH = "weights_mismatch", "receipt", 500, f"{_HANDOFF} prefill has other weights."
    UNREADABLE_RECEIPT = "unreadable_receipt", "receipt", 500, f"{_HANDOFF} prefill's receipt is unreadable."
    RECEIPT_ERROR = "guard_error", "receipt", 500, f"{_HANDOFF} it could not be checked."
    DIGEST_MISMATCH = "kv_digest", "kv_digest", 500, f"{_HANDOFF} the KV bytes differ from prefill's."
    SCRUB_ERROR = "guard_error", "receipt", 500, f"{_HANDOFF} its pages could not be cleared."
    DIGEST_ERROR = "guard_error", "kv_digest", 500, f"{_HANDOFF} it could not be checked."
    METADATA_MISMATCH = "metadata_mismatch", "receipt", 500, f"{_HANDOFF} the first token's data differ from prefill's."
    ADAPTER_MISMATCH = "adapter_mismatch", "receipt", 500, f"{_HANDOFF} prefill used another LoRA adapter."
    UNWRITTEN_HANDOFF = "write_check", "write_check", 500, f"{_HANDOFF} a part of its KV was never written."
    UNWRITTEN_RESTORE = (
        "write_check",
        "write_check",
        500,
        "A part of this request's KV was not restored after retraction.",
    )
    UNWRITTEN_LOAD = "write_check", "write_check", 500, "A part of this request's cached KV was not loaded."
    OWNERSHIP = "ownership", "ownership", 500, "This request's cached state was not its own."
    WRITE_CHECK_ERROR = "guard_error", "write_check", 500, "This request's KV could not be checked."

    __hash__ = object.__hash__  # Enum's own is written in Python, and each hand-off looks its verdict up several times

    def __init__(self, label: str, check: Check, status: int, message: str) -> None:
        self.label, self.check, self.status, self.message = label, check, status, message


_BY_LABEL = {cause.label: cause for cause in reversed(Cause)}


class Refusal(ValueError):
    """Why a request is ended, with its status and message. The counts are for the log.

    SGLang's handlers expect a ValueError, and /generate reads its status_code.
    """

    def __init__(self, cause: Cause, message: str = "", status: int = 0, **counts: int) -> None:
        super().__init__(message or cause.message)
        self.cause, self.status_code, self.counts = cause, status or cause.status, counts

    def as_finish(self) -> dict[str, Any]:
        """As the finish_reason of an output, which is how a scheduler refuses."""
        return {"type": "abort", "message": str(self), "status_code": self.status_code, "err_type": self.cause.label}

    @classmethod
    def of_long_output(cls, most: int) -> Refusal:
        """The refusal of a request that may ask for only so many new tokens."""
        cause = Cause.OUTPUT_OUTGROWS_WINDOW
        return cls(cause, f"{cause.message} Ask for at most {most} new tokens.", most_new_tokens=most)

    @classmethod
    def of_finish(cls, finish: dict[str, Any]) -> Refusal:
        """The refusal in an abort's finish_reason. Only a label travels, so this has that label's first cause."""
        if (status := int(finish.get("status_code") or 0)) < 400:
            return cls(Cause.ABORTED)
        return cls(_BY_LABEL.get(finish.get("err_type") or "", Cause.ENGINE_REJECTED), finish["message"], status)
