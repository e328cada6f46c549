"""What shows only between the workers of one model: what they must agree on, and what one leg keeps from working."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from sglang_guard.inspect.findings import Finding, Result
from sglang_guard.inspect.worker import Worker

_ONE_CHECKPOINT = "Load one checkpoint on all. If they differ on purpose, give all one --guard-weights-name."
_SAME_FILES = "If a change is under way, look again in two minutes. Give all the same files, with --guard-watch on."
_SEE_URLS = "Audit the URLs of guarded workers, which show it."


def by_model(workers: Sequence[Worker]) -> dict[str, list[Worker]]:
    """The groups of workers that serve one model, each under the title of its rows."""
    models: dict[str, list[Worker]] = {}
    for worker in workers:
        if not worker.refusal:
            models.setdefault(worker.args.get("served_model_name") or "", []).append(worker)
    # A prefill and a decode may load one model from different paths, and so name it differently.
    for name in [name for name, group in models.items() if name and is_one_leg(group)]:
        models.setdefault("", []).extend(models.pop(name))
    is_one = len(models) == 1
    return {"Between workers" if is_one or not name else f"Workers of {name}": each for name, each in models.items()}


def is_one_leg(group: Sequence[Worker]) -> bool:
    return any(worker.hands_off for worker in group) and not {"prefill", "decode"} <= {worker.role for worker in group}


def compare(workers: Sequence[Worker]) -> list[Finding]:
    """Correct each worker's protections for what the other leg keeps from working, and say where they disagree."""
    rows: list[Finding] = []
    for title, group in by_model(workers).items():
        reported = [(worker.role, worker.guard) for worker in group if not worker.guard_doubt]
        for worker in group:
            other_leg = [guard for role, guard in reported if {role, worker.role} == {"prefill", "decode"}]
            worker.guard = worker.guard and worker.guard.beside(other_leg)
        rows += (replace(row, target=title) for row in (*_weights(group), *_guards(group), *_files(group)))
    return rows


def differences(workers: Sequence[Worker], fact: Callable[[Worker], object]) -> str:
    """Each value of a fact with its workers, or nothing if all that are known agree."""
    holders: dict[object, list[str]] = {}
    for worker in workers:
        if (value := fact(worker)) is not None:
            holders.setdefault(value, []).append(worker.name)
    return "; ".join(f"{value} on {', '.join(names)}" for value, names in holders.items()) if len(holders) > 1 else ""


def _weights(group: Sequence[Worker]) -> Iterator[Finding]:
    """Only a guard at its URL identifies the weights. Otherwise SGLang's arguments are all that there is to go by."""
    identities = [worker.guard and (worker.guard.weights or worker.guard.settings.weights_name) for worker in group]
    listed = differences(group, lambda worker: worker.guard and worker.guard.weights)
    if not listed and all(identities) and len(set(identities)) == 1:
        return
    if listed := listed or differences(group, lambda worker: worker.args.get("weight_version")):
        detail = f"The weights differ, and KV from other weights gives wrong answers or is refused: {listed}."
        yield Finding("weights", Result.FINDING, detail, _ONE_CHECKPOINT)
    elif listed := differences(group, lambda worker: worker.args.get("model_path")):
        yield Finding(
            "weights", Result.INCONCLUSIVE, f"These may not be copies of one checkpoint: {listed}.", _SEE_URLS
        )


def _guards(group: Sequence[Worker]) -> Iterator[Finding]:
    legs = [worker for worker in group if worker.hands_off and worker.guard]
    if listed := differences(legs, lambda leg: leg.guard and leg.guard.format):
        detail = f"Legs with different formats count each other as unguarded: {listed}."
        yield Finding("format", Result.FINDING, detail, "Give all one version of the guard.")
    elif not all(leg.endpoint for leg in legs) and (
        listed := differences(legs, lambda leg: leg.guard and leg.guard.version)
    ):
        yield Finding("format", Result.INCONCLUSIVE, f"These versions may differ in their format: {listed}.", _SEE_URLS)
    if listed := differences(legs, lambda leg: leg.guard and leg.guard.has_api_key):
        detail = f"Legs hear of each other's refusals only if they share an API key. Has one: {listed}."
        yield Finding("keys", Result.FINDING, detail, "Give all one --api-key.")
    stock = [worker.name for worker in group if worker.role == "prefill" and not (worker.guard or worker.guard_doubt)]
    if stock and any(leg.role == "decode" and leg.has("receipt") for leg in legs):
        detail = f"A decode requires receipts, so every request through {', '.join(stock)} fails: it sends none."
        yield Finding("receipts", Result.FINDING, detail, "Guard every prefill.")


def _files(group: Sequence[Worker]) -> Iterator[Finding]:
    """A worker that refuses a changed file, or whose tenants' files lag, may still accept what was revoked."""
    holders: dict[str, list[str]] = {}
    unseen = []
    for name, guard in ((worker.name, worker.guard) for worker in group if worker.guard):
        if guard.settings_problem:
            detail = f"A changed file is not in force on {name}: {guard.settings_problem[:1000]}"
            yield Finding("settings", Result.FINDING, detail, "Mend the file, or restart if the change needs that.")
        if guard.settings.tenant_signing_key_file or guard.settings.tenant_groups_file:
            unseen += [] if guard.tenant_fingerprints else [name]
            for fingerprint in guard.tenant_fingerprints:
                holders.setdefault(fingerprint, []).append(name)
    if len(holders) > 1:
        listed = "; ".join(f"{fingerprint} on {', '.join(names)}" for fingerprint, names in holders.items())
        detail = f"The signing keys, groups or revoked names differ, so a revoked one may still be accepted: {listed}."
        yield Finding("tenant files", Result.FINDING, detail, _SAME_FILES, data={"fingerprints": holders}, leak=True)
    elif unseen and group[1:]:
        detail = f"It is not known which signing keys, groups and revoked names are in force on {', '.join(unseen)}."
        yield Finding("tenant files", Result.INCONCLUSIVE, detail, _SEE_URLS)
