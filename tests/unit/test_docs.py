import re

import pytest

from sglang_guard import config, events, metrics
from sglang_guard.engine.hooks import patching
from sglang_guard.policy.handoff import RESULTS
from tests.lab.home import CHECKOUT
from tests.lab.measure import hooks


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
        assert f"--guard-{name.replace('_', '-')}" in page("settings.md")
    for name in [*metrics.ALL, *events.REASONS, *RESULTS]:
        assert f"`{name}" in page("monitoring.md")


def test_the_example_settings_load():
    assert config.load(["--guard-config", str(CHECKOUT / "launch/guard.yaml")], {})[0].pool == "clamp"


@pytest.mark.parametrize(
    "path",
    [*sorted(CHECKOUT.glob("*.md")), CHECKOUT / "patches/README.md", *sorted(CHECKOUT.glob("docs/*.md"))],
    ids=lambda path: path.name,
)
def test_links_lead_somewhere(path):
    def exists(file, heading):
        target = path.parent / file if file else path
        return target.exists() and (not heading or heading in anchors(target))

    links = re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", path.read_text())
    assert [link for link in links if not exists(*link)] == []


def test_every_cell_of_the_matrix_is_measured():
    """`audit` would take a fault that was not run for one that the release does not have."""
    stored = (CHECKOUT / "sglang_guard/inspect/coverage.json").read_text()
    assert "not run" not in stored
