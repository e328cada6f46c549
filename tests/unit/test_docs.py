import json
import re

import pytest

from sglang_guard import config, events, metrics
from sglang_guard.engine.hooks import patching
from sglang_guard.policy.handoff import RESULTS
from tests.lab.home import CHECKOUT
from tests.lab.measure import hooks

PAGES = [*sorted(CHECKOUT.glob("*.md")), CHECKOUT / "patches/README.md", *sorted(CHECKOUT.glob("docs/*.md"))]


def is_ours(path):
    """Stored files stay as their users saved them."""
    return not path.is_relative_to(CHECKOUT / "tests/stored/files")


def page(name):
    return (CHECKOUT / "docs" / name).read_text()


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_make_hooks_names_each_wrapped_function_and_its_purpose():
    printed = hooks.render()
    for patch in (patch for kind in hooks.protections() for patch in patching.declared(kind)):
        assert (patch.name in printed, patch.method.__doc__.splitlines()[0] in printed) == (True, True)


def test_each_class_with_hooks_is_in_the_list_of_one_process():
    listed = [each.load() for process in hooks.PROCESSES.values() for each in process]
    assert sorted(listed, key=repr) == sorted(hooks.protections(), key=repr)


def test_every_setting_metric_and_label_is_documented():
    for name in config.Settings.model_fields:
        assert f"--guard-{name.replace('_', '-')}" in config.help_text()
    for name in [*metrics.ALL, *events.REASONS, *RESULTS]:
        assert f"`{name.removeprefix('sglang_guard_')}" in page("monitoring.md") + page("runbook.md")


def test_the_manual_can_be_read_in_an_hour():
    assert sum(len(path.read_text().split()) for path in PAGES if path.name != "CHANGELOG.md") <= 16_000


def test_the_code_names_only_pages_that_exist():
    files = [path for folder in ("sglang_guard", "launch", "tests") for path in (CHECKOUT / folder).rglob("*")]
    texts = (path.read_text() for path in files if path.suffix in (".py", ".yaml", ".tpl", ".html") and is_ours(path))
    named = {name for text in texts for name in re.findall(r"\bdocs/[\w-]+\.md", text)}
    assert [name for name in named if not (CHECKOUT / name).exists()] == []


def test_the_example_settings_load():
    assert config.load(["--guard-config", str(CHECKOUT / "launch/guard.yaml")], {})[0].pool == "clamp"


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    def exists(file, heading):
        target = path.parent / file if file else path
        return target.exists() and (not heading or heading in anchors(target))

    links = re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", path.read_text())
    assert [link for link in links if not exists(*link)] == []


def test_every_fault_that_audit_reports_is_measured():
    """It would take a fault that was not run for one that the release does not have."""
    faults = json.loads((CHECKOUT / "sglang_guard/inspect/coverage.json").read_text())["faults"]
    assert [name for name, row in faults.items() if "not run" in str(row)] == []
