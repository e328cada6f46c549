"""What a drill plans to send, and to whom. tests/e2e/test_drill.py sends it to real workers."""

import itertools
import json
from dataclasses import replace

import pytest

from sglang_guard import drill_rooms
from sglang_guard.inspect import drill
from sglang_guard.inspect.discovery import Server
from sglang_guard.inspect.drill import exercises, plan
from sglang_guard.inspect.drill.leg import Answer, Leg, Secrets
from sglang_guard.inspect.endpoint import KEY_VARIABLE, Endpoint
from sglang_guard.inspect.findings import BadInput, Finding, Result, verdict
from sglang_guard.inspect.status import Status
from sglang_guard.policy.exchange import is_room
from sglang_guard.policy.identity import Identifier
from tests.lab.home import CHECKOUT
from tests.unit.audit_logs import SETTINGS, protections
from tests.unit.http_server import serving

ADMIN = Secrets(admin_key="made-up-admin-key")
_ports = itertools.count(1)


def status(role, settings=(), **states):
    found = {"version": "0.2.0", "role": role, "settings": {**SETTINGS, "drills": True, **dict(settings)}}
    found |= {f"{name}_tokens": 1000 for name in ("pool", "capacity", "context", "input_limit")}
    return found | {"protections": protections(**states)}


def worker(role, model="lab", serves_http=True, **how):
    """As discovery describes one. Planning sends it nothing."""
    endpoint = Endpoint(f"http://127.0.0.1:{next(_ports)}", "", 1)
    return Server(endpoint, {"served_model_name": model}, serves_http, endpoint, status(role, **how))


def planned(*servers, secrets=ADMIN, all_pairs=True):
    items = plan.make(servers, secrets, 10_000, all_pairs)
    return [item for item in items if isinstance(item, plan.Step)], [
        item for item in items if isinstance(item, Finding)
    ]


@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize("name", ["admission", "receipt", "skip", "weights", "write_check", "kv_digest"])
def test_a_worker_that_observes_anything_is_a_finding_and_gets_nothing_faulty(role, name):
    observing = worker(role, **{name: "observing"})
    steps, rows = planned(observing, worker("prefill"), worker("decode"))
    assert [row.target for row in rows if row.leak] == [observing.endpoint.url]
    assert [step.check for step in steps if step.faulty and observing in [leg.server for leg in step.legs]] == []
    # Each of the others still gets every fault, with a partner that enforces.
    faults = [step.check for step in steps if step.faulty]
    assert sorted(faults) == sorted(["short", "swapped", "withheld write", "other leg", *["over-long", "skipped"] * 2])


def test_a_worker_that_advertises_too_much_is_a_finding_but_no_leak():
    steps, rows = planned(worker("prefill", pool="observing"), worker("decode"))
    assert (verdict(rows), any(row.leak for row in rows)) == (Result.FINDING, False)
    assert "swapped" in [step.check for step in steps]


@pytest.mark.parametrize("name", ["write_check", "write_check_restores", "write_check_loads", "weights", "side_stores"])
def test_an_unavailable_protection_is_a_finding(name):
    _, rows = planned(worker("prefill"), worker("decode", **{name: "unavailable"}))
    assert [row.detail for row in rows if row.leak] == [f"{name} is unavailable. Because of {name}."]


def test_an_unguarded_worker_is_sent_nothing():
    stock = Server(Endpoint("http://127.0.0.1:1", "", 1), {"served_model_name": "lab"}, True)
    steps, rows = planned(stock, worker("decode"))
    assert (steps, verdict(rows)) == ([], Result.FINDING)


def test_workers_without_generate_are_never_a_pass():
    steps, rows = planned(*(worker(role, serves_http=False) for role in ("prefill", "decode")))
    assert (steps, verdict(rows)) == ([], Result.INCONCLUSIVE)
    assert sum("Only its status was read" in row.detail for row in rows) == 2


def test_workers_of_two_models_are_not_paired():
    steps, rows = planned(worker("prefill", "one"), worker("decode", "another"))
    assert (steps, verdict(rows)) == ([], Result.INCONCLUSIVE)


@pytest.mark.parametrize(("all_pairs", "count"), [(True, 6), (False, 3)])
def test_every_pair_hands_off_and_every_worker_has_one_turn(all_pairs, count):
    steps, _ = planned(*map(worker, ["prefill"] * 2 + ["decode"] * 3), all_pairs=all_pairs)
    for check, wanted in (("honest", count), ("withheld write", count), ("over-long", 5), ("pages return", 5)):
        targets = [step.target for step in steps if step.check == check]
        assert (len(targets), len(set(targets))) == (wanted, wanted)


@pytest.mark.parametrize(
    ("on_prefill", "on_decode", "secrets"),
    [({"settings": {"drills": False}}, {}, ADMIN), ({}, {"write_check": "off"}, ADMIN), ({}, {}, Secrets())],
)
def test_no_write_is_withheld_unless_it_is_allowed_and_would_be_noticed(on_prefill, on_decode, secrets):
    steps, rows = planned(worker("prefill", **on_prefill), worker("decode", **on_decode), secrets=secrets)
    assert "withheld write" not in [step.check for step in steps]
    assert [row.result for row in rows if row.check == "withheld write"] == [Result.NOT_RUN]


@pytest.mark.parametrize(("longest", "wanted"), [(1, [1]), (2, [1, 2]), (10_000, [1, 22, 465, 10_000])])
def test_the_honest_lengths(longest, wanted):
    assert plan.lengths(longest) == wanted


def test_a_drill_has_rooms_that_workers_take_and_routers_do_not_draw():
    assert (is_room(room := drill_rooms.fresh()), drill_rooms.is_drill(room)) == (True, True)
    assert not any(map(drill_rooms.is_drill, [room ^ 1 << 40, str(room), None, 1]))


def leg_at(url, secrets=ADMIN, **how):
    endpoint, fields = Endpoint(url, "", 5), status("decode", **how)
    return Leg(Server(endpoint, {}, True, endpoint, fields), Status.read(fields), secrets)


@pytest.mark.parametrize(
    ("body", "answer"),
    [
        ({"text": "made-up", "meta_info": {"completion_tokens": 2, "cached_tokens": 1}}, Answer(200, 2, 1)),
        ({"meta_info": {"completion_tokens": 1, "finish_reason": {"type": "abort"}}}, Answer(200)),
        ({"meta_info": {"completion_tokens": "made-up"}}, Answer(200)),
        ("made-up", Answer(200)),
    ],
)
def test_only_numbers_are_kept_of_a_reply(body, answer):
    with serving(lambda request: request.reply(200, json.dumps(body).encode())) as server:
        assert leg_at(server.url).generate([1], 1, {}, "tenant") == answer


def test_a_worker_accepts_the_signature_of_a_made_up_tenant():
    settings = {"tenant_source": "header:x-tenant", "tenant_signing_key_file": "keys"}
    with serving(lambda request: request.reply(200)) as server:
        leg_at(server.url, Secrets(signing_key="made-up"), settings=settings).generate([1], 1, {}, "one")
    identifier = Identifier("header:x-tenant", signing_keys=[b"made-up"])
    assert identifier.tenant([server.seen[0][1]["x-tenant"]]) == b"single one"


def test_a_worker_that_only_the_router_named_gets_no_signed_name():
    settings = {"tenant_source": "header:x-tenant", "tenant_signing_key_file": "keys"}
    with serving(lambda request: request.reply(200)) as server:
        leg = leg_at(server.url, Secrets(signing_key="made-up"), settings=settings)
        leg.server = replace(leg.server, endpoint=replace(leg.server.endpoint, gets_keys=False))
        leg.generate([1], 1, {}, "one")
    assert "x-tenant" not in server.seen[0][1]


def test_nothing_faulty_is_sent_to_a_worker_that_has_stopped_enforcing_since_the_plan():
    changed = json.dumps(status("decode", receipt="observing")).encode()
    with serving(lambda request: request.reply(200, changed)) as server:
        leg = leg_at(server.url)
        [row] = drill._run([plan.Step("over-long", "", [leg], lambda: exercises.over_long(leg, None))])
    assert (row.result, [path for path, *_ in server.seen]) == (Result.INCONCLUSIVE, ["/v1/loads", "/guard/status"])


@pytest.mark.parametrize(
    ("tokens", "result"), [([0, 9, 0], Result.PASS), ([0, 9], Result.FINDING), ([5, 9], Result.NOT_RUN)]
)
def test_pages_that_stay_in_use_on_an_idle_worker_are_a_finding(tokens, result, monkeypatch):
    for name in ("_IDLE_WITHIN_S", "_STUCK_AFTER_S"):
        monkeypatch.setattr(exercises, name, 0.4 if result is Result.PASS else 0)
    loads = (json.dumps({"loads": [{"num_used_tokens": each}]}) for each in [*tokens, *tokens[-1:] * 9])
    with serving(lambda request: request.reply(200, next(loads).encode())) as server:
        leg = leg_at(server.url)
        [row] = drill._run([plan.Step("pages return", "", [leg], lambda: exercises.pages_return(leg), faulty=False)])
    assert row.result is result


def test_bad_input_is_refused_before_any_prompt(tmp_path, monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    (empty := tmp_path / "empty").write_text("")
    listing = json.dumps({"workers": [{"url": "ftp://worker"}]}).encode()
    with serving(lambda request: request.reply(200, listing)) as router:
        for argv, message in (
            (["worker.log"], "a URL cannot be used"),
            ([router.url, f"{router.url}/another"], "one router at a time"),
            ([router.url, "--admin-key-file", empty], "must hold one key"),
            ([router.url, "--tenant-signing-key-file", empty], "holds no key"),
            ([router.url, "--html", tmp_path], "is a folder"),
        ):
            with pytest.raises(BadInput, match=message):
                drill.main([*map(str, argv)])
    assert all(path.endswith("/workers") for path, *_ in router.seen)


def test_every_check_and_option_is_documented():
    manual = (CHECKOUT / "docs" / "drill.md").read_text()
    steps, _ = planned(worker("prefill", tenants="active"), worker("decode"))
    flags = [flag for action in drill._parser()._actions[1:] for flag in action.option_strings]
    assert [name for name in (*flags, *(step.check for step in steps)) if f"`{name}" not in manual] == []
