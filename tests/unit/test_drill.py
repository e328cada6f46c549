"""What a drill plans to send, and to whom. tests/e2e/test_drill.py sends it to real workers."""

import itertools
import json
from dataclasses import replace

import pytest

from sglang_guard import drill_rooms
from sglang_guard.inspect import client, drill
from sglang_guard.inspect.client import Response
from sglang_guard.inspect.drill import exercises, gateway, plan
from sglang_guard.inspect.drill.leg import Answer
from sglang_guard.inspect.drill.route import Route
from sglang_guard.inspect.endpoint import KEY_VARIABLE, Endpoint
from sglang_guard.inspect.findings import BadInput, Result, Stopped
from sglang_guard.inspect.probe.identities import VARIABLES
from sglang_guard.inspect.worker import Worker
from sglang_guard.policy.exchange import is_room
from sglang_guard.policy.identity import Identifier
from tests.lab.home import CHECKOUT
from tests.unit.audit_logs import SETTINGS, protections
from tests.unit.http_server import serving

ADMIN = "made-up-admin-key"
SIGNED = {"tenant_source": "header:x-tenant", "tenant_signing_key_file": "keys"}
_ports = itertools.count(1)


def status(role, settings=(), front_end="http", **states):
    found = {"version": "0.2.0", "role": role, "settings": {**SETTINGS, "drills": True, **dict(settings)}}
    found |= {f"{name}_tokens": 1000 for name in ("pool", "capacity", "context", "input_limit")}
    return found | {"protections": protections(**states), "front_end": front_end, "port": 7000}


def worker(role, args=(), endpoint=None, **how):
    """As discovery describes one. Planning sends it nothing."""
    endpoint = endpoint or Endpoint(None, f"http://127.0.0.1:{next(_ports)}", "", 1)
    found = Worker.of(endpoint.url, "1.0.1", {"served_model_name": "lab", **dict(args)}, endpoint)
    found.take_status(status(role, **how), endpoint)
    return found


def planned(*workers, admin_key=ADMIN, all_pairs=True):
    legs = [leg for each in workers for leg in plan.legs(each, admin_key, "")]
    return [step for step in plan.steps(plan.routes(legs, all_pairs), 10_000) if not step.why_not]


def with_leg(server, work, signing_key="", gets_keys=True, **how):
    async def with_a_client(http):
        endpoint = Endpoint(http, server.url, "", 5, gets_keys)
        return await work(*plan.legs(worker("decode", endpoint=endpoint, **how), ADMIN, signing_key))

    return client.run(with_a_client)


@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize("name", ["admission", "receipt", "skip", "weights", "write_check", "kv_digest"])
def test_a_worker_that_observes_anything_is_a_finding_and_gets_nothing_faulty(role, name):
    observing = worker(role, **{name: "observing"})
    faults = [step for step in planned(observing, worker("prefill"), worker("decode")) if step.is_faulty]
    assert plan.of_worker(observing)[0].leak
    assert observing not in [leg.worker for step in faults for leg in step.legs]
    # Each of the others still gets every fault, with a partner that enforces.
    wanted = [step.check for step in planned(worker("prefill"), worker("decode")) if step.is_faulty]
    assert (sorted(step.check for step in faults), "withheld write" in wanted) == (sorted(wanted), True)


def test_a_worker_that_advertises_too_much_is_a_finding_but_no_leak():
    row = plan.of_worker(prefill := worker("prefill", pool="observing"))[0]
    assert (row.result, row.leak) == (Result.FINDING, False)
    assert "swapped" in [step.check for step in planned(prefill, worker("decode"))]


@pytest.mark.parametrize("state", ["off", "unavailable"])
@pytest.mark.parametrize("name", ["write_check", "hold_pages", "weights", "tenants"])
def test_a_default_protection_that_is_not_in_effect_is_a_leak(name, state):
    row = plan.of_worker(worker("decode", **{name: state}))[0]
    assert (row.leak, f"{name} is {state}. Because of {name}." in row.detail) == (True, True)


def test_an_unguarded_worker_is_sent_nothing():
    stock = replace(worker("prefill"), guard=None)
    assert (planned(stock, worker("decode")), plan.of_worker(stock)[0].leak) == ([], True)


@pytest.mark.parametrize("front_end", ["grpc", "dynamo"])
def test_a_front_end_without_generate_takes_the_admin_key(front_end):
    assert "swapped" in [
        step.check for step in planned(*(worker(r, front_end=front_end) for r in ("prefill", "decode")))
    ]
    for key, settings in (("", {}), (ADMIN, {"drills": False})):
        with pytest.raises(Stopped, match="Only its status was read"):
            planned(worker("decode", front_end=front_end, settings=settings), admin_key=key)


def test_workers_of_two_models_are_not_paired_and_so_not_reached():
    workers = worker("prefill", {"served_model_name": "another"}), worker("decode")
    assert (planned(*workers), plan.reach(workers[0], []).result) == ([], Result.INCONCLUSIVE)


@pytest.mark.parametrize(("all_pairs", "count"), [(True, 6), (False, 3)])
def test_every_pair_hands_off_and_every_worker_has_one_turn(all_pairs, count):
    steps = planned(*map(worker, ["prefill"] * 2 + ["decode"] * 3), all_pairs=all_pairs)
    for check, wanted in (("honest", count), ("withheld write", count), ("over-long", 5), ("pages return", 5)):
        targets = [step.target for step in steps if step.check == check]
        assert (len(targets), len(set(targets))) == (wanted, wanted)


@pytest.mark.parametrize("check", ["honest", "tenants", "swapped", "withheld write", "other leg", "skipped"])
def test_every_rank_gets_every_exercise(check):
    steps = planned(worker("prefill", {"dp_size": 2}), worker("decode", {"attn_dp_size": 3}), all_pairs=False)
    ranks = {(leg.status.role, leg.rank) for step in steps if step.check == check for leg in step.legs}
    assert ranks == {("prefill", 0), ("prefill", 1), ("decode", 0), ("decode", 1), ("decode", 2)}


def test_a_rust_rank_on_another_node_is_named_as_not_reached():
    legs = plan.legs(rust := worker("ordinary", {"attn_dp_size": 4, "nnodes": 2}, front_end="rust"), ADMIN, "")
    assert [leg.endpoint.port for leg in legs] == [7000, 7001]
    row = plan.reach(rust, [replace(leg, has_served=True) for leg in legs])
    assert (row.result, row.data, row.detail[-5:]) == ("inconclusive", {"reached": [0, 1], "missed": [2, 3]}, "2, 3.")


@pytest.mark.parametrize(
    ("on_prefill", "on_decode", "key"),
    [({"settings": {"drills": False}}, {}, ADMIN), ({}, {"write_check": "off"}, ADMIN), ({}, {}, "")],
)
def test_no_write_is_withheld_unless_it_is_allowed_and_would_be_noticed(on_prefill, on_decode, key):
    checks = [
        step.check for step in planned(worker("prefill", **on_prefill), worker("decode", **on_decode), admin_key=key)
    ]
    assert ("swapped" in checks, "withheld write" in checks) == (True, False)


@pytest.mark.parametrize(("longest", "wanted"), [(1, [1]), (2, [1, 2]), (10_000, [1, 22, 465, 10_000])])
def test_the_honest_lengths(longest, wanted):
    assert plan.lengths(longest) == wanted


def test_a_drill_has_rooms_that_workers_take_and_routers_do_not_draw():
    assert (is_room(room := drill_rooms.fresh()), drill_rooms.is_drill(room)) == (True, True)
    assert not any(map(drill_rooms.is_drill, [room ^ 1 << 40, str(room), None, 1]))


@pytest.mark.parametrize(
    ("body", "answer"),
    [
        ({"text": "made-up", "meta_info": {"completion_tokens": 2, "cached_tokens": 1}}, Answer(200, 2, 1)),
        ([{"meta_info": {"completion_tokens": 2, "dp_rank": 0}}], Answer(200, 2, 0, 0)),
        ({"meta_info": {"completion_tokens": 1, "finish_reason": {"type": "abort"}}}, Answer(200)),
        ({"meta_info": {"completion_tokens": "made-up", "dp_rank": "made-up"}}, Answer(200)),
        ("made-up", Answer(200)),
    ],
)
def test_only_numbers_are_kept_of_a_reply(body, answer):
    assert Answer.of(Response(200, {}, json.dumps(body), 0)) == answer


def generate(leg):
    return leg.generate([1], 1, {}, "one")


def test_an_answer_from_another_rank_proves_nothing_of_this_one():
    reply = b'{"meta_info": {"completion_tokens": 1, "dp_rank": 1}}'
    with serving(lambda request: request.reply(200, reply)) as server, pytest.raises(Stopped, match="by rank 1"):
        with_leg(server, generate)


def test_a_worker_accepts_the_signature_of_a_made_up_tenant():
    with serving(lambda request: request.reply(200)) as server:
        with_leg(server, generate, "made-up", settings=SIGNED)
    identifier = Identifier("header:x-tenant", signing_keys=[b"made-up"])
    assert identifier.tenant([server.seen[0][1]["x-tenant"]]) == b"single one"


@pytest.mark.parametrize("how", [{"signing_key": "made-up", "gets_keys": False}, {}])
def test_a_worker_that_gets_no_signed_name_gets_a_salt(how):
    with serving(lambda request: request.reply(200)) as server:
        with_leg(server, generate, settings=SIGNED, **how)
    [(_, headers, body, _)] = server.seen
    assert ("x-tenant" in headers, json.loads(body)["cache_salt"]) == (False, "one")


@pytest.mark.parametrize(("has_served", "paths"), [(True, ["/guard/status"]), (False, [])])
def test_nothing_faulty_is_sent_to_a_worker_that_has_failed_or_stopped_enforcing(has_served, paths):
    def take(leg):
        leg.has_served = has_served
        return drill.take(plan.Step("over-long", "", [leg], lambda: exercises.over_long(Route(leg, leg), leg)))

    changed = json.dumps(status("decode", receipt="observing")).encode()
    with serving(lambda request: request.reply(200, changed)) as server:
        [row] = with_leg(server, take)
    assert (row.result, [path for path, *_ in server.seen]) == (Result.INCONCLUSIVE, paths)


@pytest.mark.parametrize(
    ("tokens", "was_in_use", "result"),
    [([9, 0], False, Result.PASS), ([9], False, Result.FINDING), ([9], True, Result.NOT_RUN)],
)
def test_pages_that_stay_in_use_on_an_idle_worker_are_a_finding(tokens, was_in_use, result, monkeypatch):
    for name in ("_IDLE_WITHIN_S", "_STUCK_AFTER_S"):
        monkeypatch.setattr(exercises, name, 0)
    loads = (json.dumps({"loads": [{"num_used_tokens": each}]}) for each in [*tokens, *tokens[-1:] * 9])
    with serving(lambda request: request.reply(200, next(loads).encode())) as server:
        [row] = with_leg(server, lambda leg: exercises.pages_return(replace(leg, was_in_use=was_in_use)))
    assert row.result is result


def test_bad_input_is_refused_before_any_prompt(tmp_path, monkeypatch):
    for name in (KEY_VARIABLE, *VARIABLES):
        monkeypatch.delenv(name, raising=False)
    (empty := tmp_path / "empty").write_text("")
    listing = json.dumps({"workers": [{"url": "ftp://worker"}]}).encode()
    with serving(lambda request: request.reply(200, listing)) as router:
        for argv, message in (
            (["worker.log"], "a URL must look like"),
            ([router.url, f"{router.url}/another"], "one router at a time"),
            ([router.url, "--admin-key-file", empty], "holds no key"),
            ([router.url, "--tenant-signing-key-file", empty], "holds no key"),
            ([router.url, "--html", tmp_path], "is a folder"),
            ([router.url, "--gateway", router.url, "--header", "T: a"], "two tenants"),
            ([router.url, "--header", "T: a", "--header", "T: b"], "--gateway"),
        ):
            with pytest.raises(BadInput, match=message):
                drill.main([*map(str, argv)])
    assert all(path.endswith("/workers") for path, *_ in router.seen)


def test_every_check_is_documented():
    manual = (CHECKOUT / "docs" / "tools.md").read_text()
    checks = [*(step.check for step in planned(worker("prefill"), worker("decode"))), *gateway.CHECKS, "ranks"]
    assert [name for name in checks if f"`{name}`" not in manual] == []
