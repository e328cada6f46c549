"""What users stored with commit 8abe923 opens whole, and means what it meant."""

import json
import shutil

import pytest

from tests.deploy.chart_helm import CHART
from tests.stored import reading, reports
from tests.stored.reading import FILES

MEANINGS = json.loads((FILES / "meanings.json").read_text())


def lost(then, now, path=""):
    """What `then` has and `now` has not. Maps and lists may have grown."""
    if isinstance(then, dict) and isinstance(now, dict):
        return [each for key in then for each in lost(then[key], now.get(key, "nothing"), f"{path}/{key}")]
    if isinstance(then, list) and isinstance(now, list):
        return [f"{path}: {item}" for item in then if item not in now]
    return [] if then == now else [f"{path}: {then!r} is now {now!r}"]


def renamed(settings):
    """Format 1 has two checks under other names than their protections."""
    names = {"digest": "kv_digest", "write": "write_check"}
    return settings | {"checks": {names.get(check, check): mode for check, mode in settings["checks"].items()}}


def test_a_loss_is_seen_and_an_addition_is_none():
    then = {"kept": [1, 2], "changed": {"deep": 1}, "gone": None}
    assert len(lost(then, {"kept": [2], "changed": {"deep": 2}})) == 3
    assert lost(then, {**then, "kept": [1, 2, 3], "added": 1}) == []


@pytest.mark.parametrize("name", MEANINGS["settings"])
def test_a_settings_file(name):
    left_to_default = {
        "example.yaml": {"write_check": True, "tenant_source": "auto"},
        "from-windows.yaml": {"tenant_source": "auto"},
    }
    assert lost(renamed(MEANINGS["settings"][name]) | left_to_default.get(name, {}), reading.settings(name)) == []


@pytest.mark.parametrize("secret", MEANINGS["tenants"])
def test_the_tenants_files(secret):
    assert reading.tenants(secret) == MEANINGS["tenants"][secret]


@pytest.fixture(scope="module", params=["today's defaults", "reused values"])
def chart(request, tmp_path_factory):
    """`helm upgrade --reuse-values` puts the old chart's defaults in place of the new one's."""
    folder = shutil.copytree(CHART, tmp_path_factory.mktemp("chart") / "chart")
    if request.param == "reused values":
        shutil.copy(FILES / "chart/defaults.yaml", folder / "values.yaml")
    return folder


@pytest.mark.parametrize("name", MEANINGS["chart"])
def test_a_values_file(chart, name):
    then = MEANINGS["chart"][name]
    new_defaults = {"write_check": True, "watch": True}  # no file turns either off
    if (
        "tenantSource" not in (FILES / "chart" / name).read_text()
        and "tenantSource: auto" in (chart / "values.yaml").read_text()
    ):
        new_defaults["tenant_source"] = "auto"
    settings = {role: renamed(found) | new_defaults for role, found in then["settings"].items()}
    assert lost({**then, "settings": settings}, reading.chart(name, chart)) == []


def test_every_key_and_choice_of_the_charts_schema():
    assert lost(MEANINGS["chart schema"], reading.chart_schema()) == []


def keys(value, path=""):
    """Every key in a JSON value, as a path. The name of a finding's check is a part of its keys' paths."""
    if isinstance(value, list):
        return [key for item in value for key in keys(item, f"{path}[]")]
    if isinstance(value, dict):
        path += value.get("check", "")
        return [key for name, item in value.items() for key in (f"{path}.{name}", *keys(item, f"{path}.{name}"))]
    return []


@pytest.mark.parametrize("run", [reports.of_logs, pytest.param(reports.of_a_fleet, marks=pytest.mark.full)])
def test_a_program_that_read_the_reports_can_read_todays(run, tmp_path):
    for name, now in run(tmp_path).items():
        then = json.loads((FILES / "reports" / f"{name}.json").read_text())
        if name == "exposure-columns":
            assert now[: len(then)] == then
        else:
            assert lost(keys(then), keys(now)) == [], name
            if name == "audit-of-guarded-logs":  # that guard lacks two of today's default protections
                remedies = {row["remedy"] for row in now["findings"] if row["result"] == "finding"}
                assert remedies == {"Upgrade the guard."}
                then["result"] = "finding"
            assert [now[key] for key in ("format", "command", "result")] == [
                then[key] for key in ("format", "command", "result")
            ], name
