import contextvars
import hashlib
import io
import json
from types import SimpleNamespace

import pytest

from sglang_guard import events, pseudonym
from sglang_guard.config import Settings
from sglang_guard.engine.hooks import calls
from sglang_guard.engine.tenants import setup
from sglang_guard.inspect.findings import BadInput
from sglang_guard.policy.identity import Revoked
from sglang_guard.policy.refusal import Cause, Refusal
from tests.e2e.tenants import SECRET, SIGNING_KEY, signed

TRACE_ID = "0af7651916cd43dd8448eb211c80319c"


@pytest.mark.parametrize(
    ("traceparent", "expected"),
    [(f"00-{TRACE_ID}-b7ad6b7169203331-01", TRACE_ID), (f"00-{TRACE_ID}", None), ("a customer's words", None)],
)
def test_only_a_well_formed_trace_id_is_kept(traceparent, expected):
    assert calls.trace_of([(b"traceparent", traceparent.encode())]).trace_id == expected


def test_a_request_id_stays_text_in_the_log(caplog):
    trace = calls.trace_of([(b"x-request-id", b'"\n\xff' + b"x" * 500)])
    events.report(Refusal(Cause.TOO_LONG), True, "rid", trace=trace)
    (line,) = caplog.messages
    found = json.loads(line.removeprefix("sglang_guard refusal "))
    assert ("\n" in line, found["x_request_id"], "tenant" in found) == (False, '"\n\xff' + "x" * 125, False)


@pytest.mark.parametrize("own", [None, {"thinking_budget": 3}, {"sglang_guard_trace": ["a", "b", "someone else", 9]}])
@pytest.mark.parametrize("trace", [events.NO_TRACE, events.Trace("id", TRACE_ID, "tenant")])
@pytest.mark.parametrize("media", [0, 77])
def test_a_trace_reaches_the_scheduler_and_leaves_the_message_as_it_was(own, trace, media):
    message = SimpleNamespace(sampling_params=SimpleNamespace(custom_params=own))
    (context := contextvars.copy_context()).run(calls.trace.set, trace)
    context.run(calls.attach_trace, message, media)
    assert calls.detach_trace(message) == (trace, media)
    assert message.sampling_params.custom_params == (own if own and "thinking_budget" in own else None)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    groups = f"{hashlib.sha256(b'birch').hexdigest()} team\n{hashlib.sha256(b'cedar').hexdigest()} team\n"
    for name, text in {"secret": SECRET, "other": SECRET[::-1], "keys": SIGNING_KEY, "groups": groups}.items():
        (tmp_path / name).write_text(text)

    def run(given, *arguments):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(given)))
        return pseudonym.main(["--secret-file", "secret", *arguments]), capsys.readouterr().out.splitlines()

    return run


def logged(tenants, value):
    return tenants.secret.pseudonym(tenants.identifier.tenant([value]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_gives_the_pseudonyms_that_a_worker_logs(run, encoding):
    files = {"tenant_secret_file": "secret", "tenant_groups_file": "groups"}
    by_key = setup.load(Settings(tenant_source="authorization", **files))
    by_header = setup.load(Settings(tenant_source="header:x", tenant_signing_key_file="keys", **files))
    team = logged(by_key, "Bearer cedar")
    as_sent = signed("ästér").encode().decode("latin-1")
    given = "ästér\r\n\r\nbirch \r\n".encode(encoding)
    assert run(given, "--groups-file", "groups") == (0, [logged(by_header, as_sent), "", team])
    assert run(given, "--groups-file", "groups", "--find", team) == (0, ["3"])
    assert run(given, "--groups-file", "groups", "--find", team, "--secret-file", "other") == (1, [])


def test_the_command_names_what_is_wrong(run):
    with pytest.raises(BadInput, match="--secret-file 'absent': cannot read it"):
        run(b"aster", "--secret-file", "absent")
    with pytest.raises(BadInput, match="names no tenant"):
        run(b"\n")


@pytest.mark.parametrize("line", ["aster", f" {signed('aster').upper().replace('ASTER', 'aster')} "])
def test_one_signed_name_can_be_revoked_alone(run, tmp_path, line):
    (tmp_path / "revoked").write_text(f"# a comment\n{line}\n")
    files = {"tenant_secret_file": "secret", "tenant_signing_key_file": "keys", "tenant_revoked_file": "revoked"}
    tenants = setup.load(Settings(tenant_source="cache-salt", **files))
    assert tenants.identifier.tenant([signed("birch")])
    with pytest.raises(Revoked):
        tenants.identifier.tenant([signed("aster")])
