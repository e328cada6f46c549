"""The gate's rule where a roll-out meets a fault. tests/deploy/test_chart_cluster.py has whole roll-outs."""

import pytest

from sglang_guard.inspect import rollout
from sglang_guard.inspect.rollout import Pod, obstacle
from tests.lab.cluster.processes import free_port

QUORUM = {"prefill": 2, "decode": 1}


def pod(component, revision, number=0, **state):
    return Pod(f"{component}-{revision}-{number}", component, revision, **{"up": True, **state})


def serving(revision, **router):
    return [pod(role, revision, ready=True) for role in QUORUM] + [pod("router", revision, **{"ready": True, **router})]


def waits(me, *others):
    return obstacle(me, [me, *others], QUORUM)


@pytest.mark.parametrize("component", ["prefill", "decode", "router"])
def test_outside_a_roll_out_nothing_waits(component):
    me = pod(component, "new", 1, up=False)
    assert waits(me) == waits(me, *serving("new")) == ""


@pytest.mark.parametrize("old", ["old", ""], ids=["another revision", "a chart without revisions"])
def test_a_role_goes_ahead_only_below_its_quorum(old):
    first, second, router = pod("prefill", "new"), pod("prefill", "new", 1), pod("router", "new")
    assert waits(pod("prefill", "new", up=False), *serving(old))
    assert waits(first, *serving(old)) == ""
    assert waits(second, first, *serving(old)) == "decode (0 of 1 up) and router (0 of 1 up)"
    assert waits(second, first, router, pod("decode", "new", stopping=True), *serving(old)) == "decode (0 of 1 up)"
    assert waits(router, first, pod("decode", "new"), *serving(old)) == "prefill (1 of 2 up)"
    assert waits(router, first, second, pod("decode", "new"), *serving(old)) == ""


def test_a_restart_of_the_old_router_costs_the_old_revision_no_worker():
    old = serving("old", up=False, ready=False)
    assert waits(pod("decode", "new"), *old)
    assert waits(old[-1], *old[:-1], *serving("new", ready=False)) == ""


def test_a_repair_does_not_wait_for_a_revision_that_is_down():
    assert waits(pod("decode", "new"), pod("router", "old"), pod("prefill", "old", ready=True)) == ""


def test_an_old_worker_may_come_back_and_a_new_one_join_once_its_router_serves():
    assert waits(pod("decode", "old", 1), *serving("old"), *serving("new", ready=False)) == ""
    assert waits(pod("decode", "new", 1), *serving("old"), *serving("new")) == ""


def test_the_follower_of_the_quorums_last_leader_waits_until_the_old_routers_have_stopped():
    def follower(leader):
        return Pod(f"{leader.name}-1", leader.component, "new", follower=True, up=True)

    prefill, decode, _ = new = serving("new")
    assert waits(follower(prefill), *serving("old"))
    assert waits(follower(prefill), prefill, *serving("old")) == ""
    assert waits(follower(decode), *new, *serving("old", stopping=True)) == "the routers of the other revision to stop"
    assert waits(follower(decode), *new, *serving("old", stopping=True, ready=False)) == ""


def test_without_the_api_or_its_files_the_probe_fails_with_one_line(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(free_port()))
    assert rollout.main(["serving", "fleet", str(tmp_path)]) == 1
    (tmp_path / "quorum.json").write_text("{}")
    (tmp_path / "token").write_text("made-up-token")
    assert rollout.main(["serving", "fleet", str(tmp_path)]) == 1
    no_files, no_api = capsys.readouterr().err.splitlines()
    assert ("not a pod as the chart" in no_files, "Can this pod reach it" in no_api) == (True, True)
    assert "made-up-token" not in no_api
