"""The identities and keys that the chart gives its probe and its drill."""

import re

import pytest

from sglang_guard.inspect.probe import options
from tests.deploy.chart_helm import Refused, container, pods, render

TENANT = "x-request-id-tenant"
SECRET = {"name": "fleet", "key": "any"}
BY_HEADER = {"guard": {"tenantSource": "header:X-Request-ID-Tenant"}, "secrets": {"tenantSecret": SECRET}}
REJECTING = {**BY_HEADER, "guard": {**BY_HEADER["guard"], "tenantMissing": "reject"}}
SIGNED = {**REJECTING, "secrets": {"tenantSecret": SECRET, "tenantSigningKey": SECRET}}


def secret(key):
    return {"name": "probe", "key": key}


def identities(fleet=None, **probe):
    """Each Secret holds its key's name and a line break. Variables are expanded by Kubernetes's rules."""
    main = container(pods(render(**fleet or {}, probe={"enabled": True, **probe}))["probe"])
    environ = {}
    for entry in main["env"]:
        if "value" in entry:
            environ[entry["name"]] = re.sub(r"\$\$|\$\((\w+)\)", lambda to: environ.get(to[1], "$"), entry["value"])
        elif reference := entry["valueFrom"].get("secretKeyRef"):
            environ[entry["name"]] = f"{reference['key']}-value\n"
    return list(options.parse(main["args"], environ).identities)


def test_each_identity_gets_its_headers_from_text_and_from_secrets():
    headers = {TENANT: ["aster", 12345678], "X-Api-Key": [secret("first"), secret("second")], "X-Gone": None}
    headers |= {"X-Note": 'a: "b" $(POD_IP) {{ c }} #d', "X-SMG-Routing-Key": 0}
    both = {"x-note": headers["X-Note"], "x-smg-routing-key": "0", "authorization": "Bearer fleet-value"}
    assert identities({"secrets": {"apiKey": secret("fleet")}}, headers=headers) == [
        {**both, TENANT: "aster", "x-api-key": "first-value"},
        {**both, TENANT: "12345678", "x-api-key": "second-value"},
    ]


@pytest.mark.parametrize(
    ("fleet", "probe", "expected"),
    [
        (REJECTING, {}, {TENANT: "sglang-guard-probe"}),
        (REJECTING, {"headers": {TENANT.upper(): "aster"}}, {TENANT: "aster"}),
        (REJECTING, {"url": "https://gateway.example"}, {}),
        ({"guard": {"tenantMissing": "reject"}}, {}, {TENANT: "sglang-guard-probe"}),
        (BY_HEADER, {}, {}),
        (SIGNED, {}, {}),
        (SIGNED, {"headers": {TENANT: secret("signed")}}, {TENANT: "signed-value"}),
        ({}, {"headers": None}, {}),
    ],
)
def test_the_probe_names_a_tenant_of_its_own_only_where_it_would_be_refused(fleet, probe, expected):
    assert identities(fleet, **probe) == [expected]


@pytest.mark.parametrize("name", ["Authorization", "x-api-key", "Cookie", "CF-Access-Client-Secret", TENANT])
def test_a_credential_must_come_from_a_secret(name):
    with pytest.raises(Refused, match=f"probe.headers.{name} holds a credential") as error:
        identities(SIGNED, headers={name: [secret("first"), "hunter2"]})
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    "probe",
    [
        *({"headers": {"X-Note": value}} for value in ("", "a\nX-Other: b", ["a", "b", "c"], ["a", "a"], [], {}, True)),
        {"headers": {"X Note": "a"}},
        {"args": {"header": "X-Api-Key: hunter2"}},
    ],
    ids=str,
)
def test_headers_that_the_probe_would_refuse_are_refused_at_once(probe):
    with pytest.raises(Refused, match=r"headers|X Note"):
        identities(**probe)


def drill_pod(**values):
    return pods(render(**values)).get("drill")


@pytest.mark.parametrize(("missing", "drills"), [("isolate", False), ("reject", True), ("reject", False)])
def test_the_drill_gets_the_signing_key_only_if_it_would_be_refused_without(missing, drills):
    guard = {**SIGNED["guard"], "tenantMissing": missing, "drills": drills}
    pod = drill_pod(guard=guard, secrets={**SIGNED["secrets"], "adminApiKey": SECRET})
    has_key = (missing, drills) == ("reject", False)
    assert ("signing-key" in str(container(pod)["args"]), "volumes" in pod["spec"]) == (has_key, has_key)


def test_grpc_workers_are_drilled_once_they_allow_it():
    allowed = {"guard": {"drills": True}, "secrets": {"adminApiKey": SECRET}}
    assert [drill_pod(sglang={"frontEnd": "grpc"}, **more) is None for more in ({}, allowed)] == [True, False]


def test_the_drill_takes_the_probes_two_keys_to_a_gateway():
    drill, keys = {"args": {"gateway": "https://made-up"}}, {"probeApiKey": secret("a"), "probeApiKey2": secret("b")}
    env = {each["name"]: each.get("valueFrom") for each in container(drill_pod(drill=drill, secrets=keys))["env"]}
    assert [env[name]["secretKeyRef"]["key"] for name in ("PROBE_API_KEY", "PROBE_API_KEY_2")] == ["a", "b"]
    with pytest.raises(Refused, match="probeApiKey2"):
        drill_pod(drill=drill)
