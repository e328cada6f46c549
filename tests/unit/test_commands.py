"""With elastic ranks on several nodes, a launch has no key with which to mark its commands."""

from types import SimpleNamespace

import pytest

from sglang_guard.config import Settings
from sglang_guard.engine.frontends import adapters, tokenizer
from sglang_guard.engine.hooks import commands, run
from sglang_guard.engine.tenants.aborts import OwnAborts
from sglang_guard.policy.refusal import Cause


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.setattr(run, "_current", run.Run(settings=Settings(), key=""))


@pytest.mark.parametrize("command", commands.Command)
def test_no_client_can_send_a_command_as_an_id(command):
    forged, passed_on = commands.spelled(command, "x"), []
    assert commands.parse(forged) == (command, "x")
    for rid in (forged, ["honest", forged]):
        assert tokenizer._refusal_of_names(None, SimpleNamespace(rid=rid), False).cause is Cause.INVALID_REQUEST
    for rid in (forged, "sglang-guard-drill-1"):
        OwnAborts(Settings()).abort_request(lambda _, rid: passed_on.append(rid), None, rid)
    assert passed_on == ["sglang-guard-drill-1"]


@pytest.mark.parametrize("adapter", [adapters.Grpc(), adapters.Rust()])
def test_front_ends_whose_ids_the_guard_cannot_see_do_not_start(adapter, monkeypatch):
    monkeypatch.setattr(adapters.front_ends, "rust_hears_of_aborts", lambda: True)
    found = [adapter.obstacle(SimpleNamespace(nnodes=nodes, elastic_ep_backend="mooncake")) for nodes in (1, 2)]
    assert ["--elastic-ep-backend" in reason for reason in found] == [False, True]
