"""The release's flags, variables, settings files and chart values mean today what they meant then."""

import json
import re

import pytest

from sglang_guard import config
from tests.compat.released import lost, python
from tests.deploy.chart_helm import command_line, container, pods, render
from tests.lab.home import CHECKOUT

CHART = "launch/helm/sglang-guard"
DESCRIBE = """
import dataclasses, json
from sglang_guard import config
settings = {field.name: dict(field.metadata) for field in dataclasses.fields(config.Settings)}
print(json.dumps({"settings": settings, "checks": config.CHECKS, "booleans": list(config._BOOLEANS)}))
"""
LOAD = """
import dataclasses, json, sys
from sglang_guard import config
loaded = [config.load(argv, environ) for argv, environ in json.load(sys.stdin)]
print(json.dumps([[dataclasses.asdict(settings), rest] for settings, rest in loaded]))
"""


def assert_read_alike(released, cases):
    """Each case is a command line and variables."""
    assert cases
    expected = json.loads(python(released, "-c", LOAD, stdin=json.dumps(cases)))
    for case, (old, old_rest) in zip(cases, expected, strict=True):
        settings, rest = config.load(*case)
        assert (settings.model_dump(mode="json", include=set(old)), rest) == (old, old_rest), case


@pytest.fixture(scope="module")
def values(released):
    """Each released setting, with every value that the release lists for it, or with examples."""
    old = json.loads(python(released, "-c", DESCRIBE))
    by_form = {
        "[on|off]": old["booleans"],
        "CHECK=MODE,...": [f"{check}={mode}" for check in old["checks"] for mode in old["settings"]["mode"]["choices"]],
        "N": ["1", "100", "40%"],
        "FILE": ["/made up/Fichier é"],
        "{none,authorization,header:NAME}": ["none", "authorization", "header:X-Tenant"],
    }
    return {name: about.get("choices") or by_form[about["value"]] for name, about in old["settings"].items()}


def test_every_flag_and_variable(released, values):
    cases = [([], {})]
    for name, texts in values.items():
        flag = f"--guard-{name.replace('_', '-')}"
        for text in texts:
            cases += [(["--tp", "2", flag, text, "model"], {}), ([], {f"SGLANG_GUARD_{name.upper()}": text})]
        cases.append(([f"{flag}={text}" for text in texts], {f"SGLANG_GUARD_{name.upper()}": texts[0]}))
    assert_read_alike(released, cases)


def test_settings_files(released, values, tmp_path):
    texts = [(released / "launch/guard.yaml").read_text()]
    texts += re.findall(r"```yaml\n(.*?)```", (released / "docs/settings.md").read_text(), re.S)
    texts.append("".join(f"{name}: {examples[-1]}\n" for name, examples in values.items()))
    cases = []
    for text in texts:
        for encoding, line_end in [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]:
            file = tmp_path / f"{len(cases)}.yaml"
            file.write_text(text, encoding, newline=line_end)
            cases += [(["--guard-config", str(file)], {}), ([], {"SGLANG_GUARD_CONFIG": str(file)})]
    assert_read_alike(released, cases)


def test_values_files_give_the_same_workers_with_todays_chart(released):
    examples = sorted((released / CHART / "examples").glob("*.yaml"))
    assert examples
    for file in [released / CHART / "values.yaml", *examples, released / "tests/deploy/chart_everything.yaml"]:
        old, new = render(file, chart=released / CHART), render(file)
        assert lost(old, new) == [], file.name
        for name in pods(old):
            if name.startswith(("prefill", "decode")):
                then, now = command_line(old, name), command_line(new, name)
                settings = now[0].model_copy(update={"watch": False})
                assert (settings, lost(then[1], now[1])) == (then[0], []), (file.name, name)


def test_the_chart_asks_nothing_new_of_an_image_of_the_release(released):
    old, new = (render(chart=code / CHART, image={"tag": "0.1.0"}) for code in (released, CHECKOUT))
    assert {name: container(pod)["args"] for name, pod in pods(new).items()} == {
        name: container(pod)["args"] for name, pod in pods(old).items()
    }


def test_every_key_of_the_charts_schema(released):
    def declared(schema, node, path=""):
        while "$ref" in node:
            node = schema["definitions"][node["$ref"].rpartition("/")[2]]
        yield from (f"{path}={choice}" for choice in node.get("enum", ()))
        for key, child in node.get("properties", {}).items():
            yield f"{path}.{key}"
            yield from declared(schema, child, f"{path}.{key}")

    old, new = (json.loads((code / CHART / "values.schema.json").read_text()) for code in (released, CHECKOUT))
    assert lost(set(declared(old, old)), declared(new, new)) == []
