"""The dashboard and the rules, on a real Prometheus that scrapes a guarded pair and a stock prefill."""

import contextlib
import json
import math
import re
import runpy
from functools import partial
from types import SimpleNamespace

import pytest
import requests
import yaml

from sglang_guard.inspect.findings import Result
from tests.deploy.prometheus import PATIENCE_S, RULES, Prometheus, promtool
from tests.e2e.checks import cancel
from tests.e2e.smoke_rows import protections_of
from tests.lab.cluster.client import Pair, busy, eventually, greedy, metric, prompt
from tests.lab.cluster.processes import STOCK, Cluster
from tests.lab.faults.injected import Fault
from tests.lab.faults.slip_traffic import Slips
from tests.lab.faults.slips import Slip
from tests.lab.home import CHECKOUT

FOLDER = CHECKOUT / "launch/dashboards"
DASHBOARD = json.loads((FOLDER / "sglang-guard.json").read_text())
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"] if panel["type"] != "row"}
BEHIND_STOCK = ("hold_pages", "kv_digest")  # what a decode lacks while one of its prefills has no guard


def test_the_json_is_what_the_script_writes(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    rendered = runpy.run_path(FOLDER / "build.py")["render"]()
    assert rendered == (FOLDER / "sglang-guard.json").read_text(), "run launch/dashboards/build.py"


def test_panels_fill_the_grid_without_overlap():
    boxes = [SimpleNamespace(**panel["gridPos"]) for panel in DASHBOARD["panels"]]
    cells = [(box.y + y, box.x + x) for box in boxes for y in range(box.h) for x in range(box.w)]
    assert sorted(cells) == [(y, x) for y in range(max(cells)[0] + 1) for x in range(24)]


def test_a_tile_counts_events_before_a_workers_first_scrape(tmp_path):
    series = 'sglang_guard_would_reject_total{{job="llm", instance="{}", reason="count_mismatch"}}'.format
    case = {
        "interval": "1m",
        "input_series": [
            {"series": series("old"), "values": "7x99 8x20"},
            {"series": series("new"), "values": "_x100 2x20"},
        ],
        "promql_expr_test": [
            {
                "expr": fill_in(PANELS["Bad hand-offs served"]["targets"][0]["expr"], "llm"),
                "eval_time": "2h",
                "exp_samples": [{"labels": "{}", "value": 3}],
            }
        ],
    }
    (tmp_path / "case.yaml").write_text(yaml.safe_dump({"tests": [case]}))
    promtool("test", "rules", tmp_path / "case.yaml")


def worker_series(name, role="decode", **states):
    """What a guarded worker exports."""
    found = {f'info{{role="{role}", ': 1}
    for each, current in {"pool": "active", **states}.items():
        for state in ("active", "observing", "off", "unavailable"):
            found[f'protection{{protection="{each}", state="{state}", '] = state == current
    return [
        {"series": f'sglang_guard_{start}job="llm", instance="{name}"}}', "values": f"{int(value)}x1"}
        for start, value in found.items()
    ]


def test_the_top_row_goes_by_reported_states(tmp_path):
    workers = [
        *worker_series("sound", kv_digest="active", scrub="off"),
        *worker_series("ordinary", "ordinary", skip="off", hold_pages="off"),
        *worker_series("mori", hold_pages="unavailable"),
        *worker_series("later", a_later_one="observing"),
        *worker_series("no-holds", hold_pages="off"),
        *worker_series("benchmark", write_check="off"),
        *worker_series("prefill", "prefill", write_check="off"),
        *worker_series("no-ledger", "ordinary", ownership="off"),
        {"series": 'sglang_guard_single_tenant{job="llm", instance="sound"}', "values": "0x1"},
        {"series": 'sglang_guard_single_tenant{job="llm", instance="ordinary"}', "values": "1x1"},
    ]
    tiles = {"Workers protected": 37, "Lenient": 4, "Protection unavailable": 1, "One tenant seen": 1}
    expected = {title: [{"labels": "{}", "value": value}] for title, value in tiles.items()}
    row = '{{job="llm", worker="{}", protection="{}", state="{}"}}'.format
    expected["Protections not in effect"] = [
        {"labels": row(*cells), "value": 1}
        for cells in [
            ("mori", "hold_pages", "unavailable"),
            ("later", "a_later_one", "observing"),
        ]
    ]
    checks = [
        {"expr": fill_in(PANELS[title]["targets"][0]["expr"], "llm"), "eval_time": "1m", "exp_samples": samples}
        for title, samples in expected.items()
    ]
    case = {"interval": "1m", "input_series": workers, "promql_expr_test": checks}
    (tmp_path / "case.yaml").write_text(yaml.safe_dump({"tests": [case]}))
    promtool("test", "rules", tmp_path / "case.yaml")


def address(process):
    return f"127.0.0.1:{process.port}"


def direct_jobs(workers):
    """The chart's labels; and a plain scrape, renamed as sglang-router would if it passed 1.0.1's metrics on."""
    pods = [
        {"targets": [address(worker)], "labels": {"namespace": "lab", "pod": name, "sglang_role": worker.role}}
        for name, worker in workers.items()
    ]
    rename = {"source_labels": ["__name__"], "regex": "sglang:(.+)", "target_label": "__name__"}
    return [
        {"job_name": "chart", "static_configs": pods},
        {
            "job_name": "underscores",
            "static_configs": [{"targets": [address(worker) for worker in workers.values()]}],
            "metric_relabel_configs": [{**rename, "replacement": "sglang_$1"}],
        },
    ]


def router_jobs(cluster, workers):
    routers = {kind: cluster.router(kind, *workers.values()) for kind in ("sglang-router", "smg")}
    return [
        {"job_name": kind, "metrics_path": "/engine_metrics", "static_configs": [{"targets": [address(router)]}]}
        for kind, router in routers.items()
    ]


def traffic_and_faults(pair, stock, slips, seed):
    slips.arm(Slip.DOUBLE_FREE)  # prefill computes the next request again
    assert pair.ask(greedy(prompt(100, seed))).status == 200
    assert stock.ask(greedy(prompt(100))).status == 200
    assert pair.ask(greedy(prompt(600))).status == 400
    assert pair.ask(greedy(prompt(100, seed, Fault.CUT_PROMPT))).status == 400
    assert pair.ask(greedy(prompt(100, seed, Fault.SWAP_PAGES))).status == 200  # the digest only observes
    assert eventually(lambda: not busy(pair.decode), PATIENCE_S)
    holds = metric(pair.decode.url, "sglang_guard_holds_total")
    cancel(pair, 300)
    assert eventually(lambda: metric(pair.decode.url, "sglang_guard_holds_total") > holds, PATIENCE_S)


@pytest.fixture(scope="module", params=[pytest.param(each, marks=pytest.mark.full) for each in ("direct", "routers")])
def fleet(request, tmp_path_factory):
    """Lives through three phases, and notes a moment at the end of each."""
    folder, direct = tmp_path_factory.mktemp("prometheus"), request.param == "direct"
    (folder / "secret").write_text("a made-up secret, long enough for the lab")
    both = f"--guard-kv-digest on --guard-tenant-source authorization --guard-tenant-secret-file {folder}/secret"
    lenient = "--guard-receipts optional --guard-checks kv_digest=observe"
    on_decode, slips = "--guard-scrub on --decode-log-interval 1", Slips(folder)
    with Cluster("1.0.1" if direct else "0.5.19") as cluster, contextlib.ExitStack() as exits:
        workers = {
            "prefill": cluster.worker("prefill", f"{both} --guard-pool clamp", env=slips.env),
            "decode": cluster.worker("decode", f"{both} {lenient} {on_decode}"),
            "stock": cluster.worker("prefill", launcher=STOCK),
        }
        jobs = direct_jobs(workers) if direct else router_jobs(cluster, workers)
        prometheus = Prometheus(folder, jobs)
        exits.callback(prometheus.stop)
        cluster.wait()
        prometheus.wait()
        pair, stock = Pair(workers["prefill"], workers["decode"]), Pair(workers["stock"], workers["decode"])

        prometheus.scrape()
        for worker in workers.values():
            requests.get(f"{worker.url}/health_generate", timeout=PATIENCE_S).raise_for_status()
        idle = prometheus.moment()
        for _ in range(2):
            assert stock.ask(greedy(prompt(100))).status == 200
        gaps = partial(metric, pair.decode.url, "sglang_guard_protection", state="unavailable")
        assert eventually(lambda: gaps() == len(BEHIND_STOCK), PATIENCE_S)  # it follows the status within seconds
        blind = prometheus.moment()
        traffic_and_faults(pair, stock, slips, "first")
        prometheus.scrape()  # some series begin with their first event, and a rate needs two samples
        traffic_and_faults(pair, stock, slips, "second")
        for _ in range(10):  # none of these names a tenant, and that alert needs over 20
            assert pair.ask(greedy(prompt(5))).status == 200
        yield SimpleNamespace(
            prometheus=prometheus,
            jobs=[job["job_name"] for job in jobs],
            workers=workers,
            direct=direct,
            idle=idle,
            blind=blind,
            end=prometheus.moment(),
        )


def fill_in(expr, job):
    """As Grafana does, with one job chosen and the other variables at All."""
    values = {variable["name"]: variable.get("allValue") for variable in DASHBOARD["templating"]["list"]}
    values |= {"job": job, "__range": "1h", "__rate_interval": "10m"}
    return re.sub(r"\$([a-z_]+)", lambda match: values[match[1]], expr)


def lines(fleet, target, job):
    """The last value of each line that a query draws, by its legend."""
    expr = fill_in(target["expr"], job)
    if target["instant"]:
        found = [(series["metric"], series["value"]) for series in fleet.prometheus.query(expr, fleet.end)]
    else:
        series = fleet.prometheus.get("query_range", query=expr, start=fleet.end - 60, end=fleet.end, step=5)["result"]
        found = [(each["metric"], each["values"][-1]) for each in series]
    legend = target["legendFormat"].replace("{{", "{").replace("}}", "}")
    return {legend.format(**labels): float(value) for labels, (_, value) in found if not math.isnan(float(value))}


def shown(fleet, title, job):
    return {name: value for target in PANELS[title]["targets"] for name, value in lines(fleet, target, job).items()}


def name_of(fleet, labels):
    if set(labels) <= {"namespace", "job"}:
        return "fleet"
    place = labels.get("worker") or labels.get("worker_addr") or labels["instance"]
    return next(name for name, worker in fleet.workers.items() if place in (name, worker.url, address(worker)))


@pytest.mark.parametrize("title", PANELS)
def test_every_query_has_data(fleet, title):
    for job in fleet.jobs:
        for target in PANELS[title]["targets"]:
            assert lines(fleet, target, job), (job, target["expr"])


def test_no_panel_looks_healthy_without_workers(fleet):
    assert [title for title in PANELS if shown(fleet, title, "no-such-job")] == []


def test_the_variables_have_values(fleet):
    found = {}
    for variable in DASHBOARD["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        found[label] = fleet.prometheus.get(f"label/{label}/values", **{"match[]": fill_in(series, ".*")})
    assert (found["namespace"], found["job"]) == (["lab"] if fleet.direct else [], fleet.jobs)
    assert len(found["instance"]) == (3 if fleet.direct else 2)


def test_the_top_row_tells_what_happened(fleet):
    for job in fleet.jobs:
        tiles = {title: shown(fleet, title, job)[""] for title, panel in PANELS.items() if panel["type"] == "stat"}
        # increase() extrapolates, so counts of events are estimates.
        for title, count in {"Hand-offs refused": 2, "Bad hand-offs served": 2, "Unverified hand-offs": 4}.items():
            assert count <= tiles.pop(title) <= 2 * count, title
        workers = {"Workers protected": 33, "Without the guard": 1, "Lenient": 1, "Not answering": 0, "Short pools": 2}
        assert tiles == {**workers, "Protection unavailable": 1, "One tenant seen": 0}
        rows = fleet.prometheus.query(fill_in(PANELS["Workers"]["targets"][0]["expr"], job), fleet.end)
        modes = sorted((name_of(fleet, row["metric"]), row["metric"]["mode"]) for row in rows)
        assert modes == [("decode", "enforce"), ("prefill", "enforce"), ("stock", "NO GUARD")]
        rows = fleet.prometheus.query(
            fill_in(PANELS["Protections not in effect"]["targets"][0]["expr"], job), fleet.end
        )
        gaps = {(name_of(fleet, row["metric"]), row["metric"]["protection"], row["metric"]["state"]) for row in rows}
        assert gaps == {("decode", "receipt", "observing"), *(("decode", name, "unavailable") for name in BEHIND_STOCK)}


def test_helm_test_fails_that_fleet_for_the_same_gaps(fleet):
    urls = [fleet.workers[name].url for name in ("prefill", "decode")]
    prefill, decode = rows = protections_of(*urls)
    assert [(row.result, row.target) for row in rows] == [(Result.FINDING, url) for url in urls]
    assert all(gap in decode.detail for gap in ("receipt is observing", "kv_digest is unavailable"))
    assert "kv_digest is unavailable" in prefill.detail, prefill.detail  # it works only on both legs


def test_the_graphs_tell_what_happened(fleet):
    for job in fleet.jobs:
        for title, legends in {
            "Hand-offs by result": {"verified", "unverified", "skipped", "count_mismatch", "kv_digest"},
            "Rejections by reason": {"too_long", "count_mismatch", "kv_digest (observed)"},
            "KV digests by result": {"verified", "mismatch", "one_side_off"},
            "Write checks by result": {"written"},
            "Requests computed again, and repairs": {"ownership", "repairs"},
            "Holds by outcome": {"confirmed"},
            "The guard's own latency": {"kv_digest p50", "scrub p99"},
            "Cache hits": {"cached"},
            "Requests by tenant identity": {"anonymous"},
        }.items():
            assert legends <= {legend for legend, value in shown(fleet, title, job).items() if value > 0}, title
        shares = shown(fleet, "Pool against context", job)
        by_name = {name_of(fleet, {"worker": worker}): share for worker, share in shares.items()}
        assert by_name == {"prefill": 512 / 1024, "decode": (1400 - 32) / 1024, "stock": 512 / 1024}


def conditions(fleet, job, at):
    """The alerts that would fire if things stayed as they were then, each with its worker, check or protection."""
    found = [(rule, series["metric"]) for rule in RULES for series in fleet.prometheus.query(rule["expr"], at)]
    return {
        (
            rule["alert"].removeprefix("SGLangGuard"),
            labels.get("check") or labels.get("protection") or name_of(fleet, labels),
        )
        for rule, labels in found
        if labels["job"] == job
    }


def test_the_alerts_follow_the_fleet(fleet):
    always = {("PoolBelowContext", "stock"), ("WorkerUnguarded", "stock"), ("ObserveModeLeftOn", "receipt")}
    unverified = {*always, ("UnverifiedHandoffs", "decode")}
    unverified |= {("ProtectionUnavailable", name) for name in BEHIND_STOCK}
    for job in fleet.jobs:
        idle = {*always, ("ObserveModeLeftOn", "kv_digest")}
        assert conditions(fleet, job, fleet.idle) == idle, "health checks alone are not traffic"
        assert conditions(fleet, job, fleet.blind) == {*unverified, ("NothingVerified", "decode")}
        at_the_end = {
            *unverified,
            ("HandoffRefused", "decode"),
            ("ForeignKV", "prefill"),
            ("AnonymousRequests", "fleet"),
        }
        assert conditions(fleet, job, fleet.end) == at_the_end


def test_the_refusal_alert_fires(fleet):
    def firing():
        alerts = fleet.prometheus.query('ALERTS{alertname="SGLangGuardHandoffRefused", alertstate="firing"}')
        return {tuple(alert["metric"][label] for label in ("job", "reason", "severity")) for alert in alerts}

    findings = [("count_mismatch", "warning"), ("kv_digest", "critical")]
    expected = {(job, *finding) for job in fleet.jobs for finding in findings}
    assert eventually(lambda: firing() == expected, PATIENCE_S), firing()


def test_a_dead_worker_shows_only_if_scraped_directly(fleet):
    """Last, since it stops a worker."""
    fleet.workers["stock"].stop()
    silent, unguarded = (PANELS[title]["targets"][0]["expr"] for title in ("Not answering", "Without the guard"))

    def tiles(job):
        return [
            series["value"][1] for expr in (silent, unguarded) for series in fleet.prometheus.query(fill_in(expr, job))
        ]

    for job in fleet.jobs:
        assert eventually(lambda job=job: tiles(job) == ["1" if fleet.direct else "0", "0"], PATIENCE_S), tiles(job)
