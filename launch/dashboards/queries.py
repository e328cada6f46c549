"""The PromQL that the dashboard's panels share. Every selector obeys the dashboard's variables."""

FILTERS = ("namespace", "job", "instance")
WORKER = "namespace, job, instance, worker_addr"  # the router's /engine_metrics adds the last
BAD_HANDOFF = 'reason=~".+_mismatch|.+_receipt|other_format|kv_digest|write_check|guard_error"'


def select(name: str, *matchers: str) -> str:
    return name + "{" + ", ".join([*matchers, *(f'{label}=~"${label}"' for label in FILTERS)]) + "}"


def guard(name: str, *matchers: str) -> str:
    return select(f"sglang_guard_{name}", *matchers)


def upstream(name: str, *matchers: str, form: str = "{}") -> str:
    """One of SGLang's own metrics, as a worker spells it or as the router does."""
    return "(" + " or ".join(form.format(select(f"sglang{mark}{name}", *matchers)) for mark in ":_") + ")"


def rate(series: str) -> str:
    return f"rate({series}[$__rate_interval])"


def named(expr: str) -> str:
    """Adds the label `worker`: the best name that the scrape gave."""
    for label in ("instance", "pod", "worker_addr"):
        expr = f'label_replace({expr}, "worker", "$1", "{label}", "(.+)")'
    return expr


GUARDED = f"({guard('info')} == 1)"  # settings that --guard-watch has replaced stay, at 0
EVERYONE = f"group by ({WORKER}) ({upstream('context_len')} or {GUARDED})"
UNGUARDED = f"{upstream('context_len')} unless on ({WORKER}) {GUARDED}"


def protection(state: str) -> str:
    return guard("protection", f'state="{state}"') + " == 1"


_TURNED_OFF = guard("protection", 'protection=~"hold_pages|write_check"', 'state="off"')
_NO_LEDGER = guard("protection", 'protection="ownership"', 'state="off"')
_DECODES = guard("info", 'role="decode"')
LENIENT = f"{protection('observing')} or {_NO_LEDGER} == 1 or ({_DECODES} and on ({WORKER}) {_TURNED_OFF} == 1)"
UNAVAILABLE = protection("unavailable")
PROTECTED = f"{protection('active')} unless on ({WORKER}) ({LENIENT} or {UNAVAILABLE})"
NOT_IN_EFFECT = f"{protection('observing')} or {UNAVAILABLE}"
# Without the guard there are only SGLang's gauges, which leave out the tokens that it reserves.
CAPACITY_OVER_CONTEXT = (
    f"{guard('capacity_tokens')} / {guard('context_tokens')} or on ({WORKER}) "
    f"min by ({WORKER}, pod) ({upstream('max_total_num_tokens')} / {upstream('context_len')})"
)


def workers(expr: str) -> str:
    return f"count(group by ({WORKER}) ({expr}))"


def events(series: str) -> str:
    """With those before a new worker's first scrape, which increase() cannot see."""
    early = f"min_over_time({series}[$__range]) unless last_over_time({series}[1h] offset $__range)"
    return f"round(sum(increase({series}[$__range])) + (sum({early}) or vector(0)))"


def totals(label: str, name: str) -> str:
    """Rates by one label. Most values stay at zero, and would crowd the legend."""
    happened = f"sum by ({label}) (increase({guard(name)}[$__range] @ end())) > 0"
    return f"sum by ({label}) ({rate(guard(name))}) and {happened}"
