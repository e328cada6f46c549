import re
from pathlib import Path

import pytest
import yaml

from sglang_guard import events, metrics
from sglang_guard.policy.handoff import RESULTS
from tests.deploy.prometheus import RULE_FILE, RULES, promtool
from tests.lab.home import CHECKOUT
from tests.unit.audit_logs import PROTECTIONS

CASE_FILE = Path(__file__).with_name("alert_cases.yaml")
ALERTS = list(dict.fromkeys(rule["alert"] for rule in RULES))
RUNBOOK = (CHECKOUT / "docs/runbook.md").read_text()

# How each way of scraping spells SGLang's metrics, and labels the worker called {}.
SCRAPES = {
    "plain": ("sglang:", {"instance": "{}"}),
    "chart": ("sglang:", {"namespace": "serving", "instance": "{}:30000", "pod": "{}", "sglang_role": "decode"}),
    "sglang-router": ("sglang_", {"instance": "router", "pod": "router", "worker_addr": "{}"}),
}


def test_the_rules_pass_lint():
    promtool("check", "rules", "--lint-fatal", RULE_FILE)


@pytest.mark.parametrize("scrape", SCRAPES)
def test_alerts_fire_when_they_should_and_only_then(scrape, tmp_path):
    prefix, labels = SCRAPES[scrape]
    matchers = ", ".join(f'{label}="{value}"'.format(r"\g<1>") for label, value in labels.items())
    cases = yaml.load(CASE_FILE.read_text(), yaml.BaseLoader)["tests"]  # as text: 0x9 is ten zeros, not a number
    for number, case in enumerate(cases):
        for item in case["input_series"]:
            item["series"] = re.sub(r'instance="(.+?)"', matchers, item["series"].replace("sglang:", prefix))
        for check in case["alert_rule_test"]:
            for expected in (alert["exp_labels"] for alert in check.get("exp_alerts", ())):
                worker = expected.get("instance")
                kept = {label: value for label, value in labels.items() if worker or label == "namespace"}
                expected.update({label: value.format(worker) for label, value in kept.items()})
        suite = {"rule_files": [str(RULE_FILE)], "evaluation_interval": case["interval"], "tests": [case]}
        (tmp_path / f"{number}.yaml").write_text(yaml.safe_dump(suite))
    promtool("test", "rules", *tmp_path.iterdir())


def assert_firing(tmp_path, series, at, alerts):
    """At this minute these alerts fire, and no other. `series` maps each name to its values, one a minute."""
    expr = 'group by (alertname, severity, protection, reason) (ALERTS{alertstate="firing"})'
    samples = [{"labels": f"{{{labels}}}", "value": 1} for labels in alerts]
    case = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [{"expr": expr, "eval_time": f"{at}m", "exp_samples": samples}],
    }
    (tmp_path / "case.yaml").write_text(yaml.safe_dump({"rule_files": [str(RULE_FILE)], "tests": [case]}))
    promtool("test", "rules", tmp_path / "case.yaml")


def test_any_protection_that_is_unavailable_fires_an_alert(tmp_path):
    series = {f'sglang_guard_protection{{protection="{name}", state="unavailable"}}': "1x31" for name in PROTECTIONS}
    alert = 'alertname="SGLangGuardProtectionUnavailable", severity="warning", protection="{}"'.format
    assert_firing(tmp_path, series, 31, map(alert, PROTECTIONS))


@pytest.mark.parametrize(("counter", "severity"), [("rejections", "warning"), ("would_reject", "critical")])
def test_other_weights_and_another_format_are_bad_hand_offs_and_no_burst(tmp_path, counter, severity):
    reasons = ("weights_mismatch", "other_format")
    series = {f'sglang_guard_{counter}_total{{reason="{reason}"}}': "0+50x9" for reason in reasons}
    alert = f'alertname="SGLangGuardHandoffRefused", severity="{severity}", reason="{{}}"'.format
    assert_firing(tmp_path, series, 9, map(alert, reasons))


def test_every_alert_has_a_firing_and_a_silent_case():
    checks = [check for case in yaml.safe_load(CASE_FILE.read_text())["tests"] for check in case["alert_rule_test"]]
    covered = {(check["alertname"], "exp_alerts" in check) for check in checks}
    assert covered == {(alert, fires) for alert in ALERTS for fires in (True, False)}


def test_the_runbook_has_an_entry_for_each_alert_and_no_other():
    assert re.findall(r"^## (SGLangGuard\w+)$", RUNBOOK, re.MULTILINE) == ALERTS
    for rule in RULES:
        anchor = rule["alert"].lower()
        assert rule["annotations"]["runbook"] == rule["annotations"]["runbook_url"] == f"docs/runbook.md#{anchor}"


def test_the_runbook_covers_every_reason():
    assert [reason for reason in events.REASONS if f"`{reason}`" not in RUNBOOK] == []


@pytest.mark.parametrize(
    "path", [RULE_FILE, CHECKOUT / "launch/dashboards/sglang-guard.json"], ids=lambda path: path.name
)
def test_queries_agree_with_the_code(path):
    text = path.read_text().replace('\\"', '"')
    assert set(re.findall(r"(sglang_guard_\w+?)(?:_bucket)?\b", text)) <= set(metrics.ALL)
    (pattern,) = set(re.findall(r'reason=~"(.+?)"', text))
    bad = set(RESULTS) - {"unverified", "skipped", "verified"}
    assert {reason for reason in events.REASONS if re.fullmatch(pattern, reason)} == bad
    assert set(re.findall(r'reason!~"(.+?)"', text)) <= {f"{pattern}|peer_refused"}
