"""`python launch/dashboards/build.py` writes sglang-guard.json. Change the dashboard here, never in the JSON."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.cog.builder import Builder
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.prometheus import PromQueryFormat
from queries import (
    BAD_HANDOFF,
    CAPACITY_OVER_CONTEXT,
    EVERYONE,
    FILTERS,
    GUARDED,
    LENIENT,
    NOT_IN_EFFECT,
    PROTECTED,
    UNAVAILABLE,
    UNGUARDED,
    events,
    guard,
    named,
    rate,
    select,
    totals,
    upstream,
    workers,
)

OUTPUT = Path(__file__).with_name("sglang-guard.json")
SOURCE = models.DataSourceRef(type_val="prometheus", uid="${datasource}")


def query(expr: str, legend: str = "") -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(SOURCE).expr(expr).legend_format(legend).ref_id("A")


def steps(base: str, value: float, above: str) -> dashboard.ThresholdsConfig:
    colours = [models.Threshold(color=base), models.Threshold(value, above)]
    return dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(colours)


def tile(title: str, text: str, expr: str, colours: dashboard.ThresholdsConfig) -> stat.Panel:
    """Zero if the query finds nothing, but only while there are workers: an empty scrape must not look healthy."""
    return (
        stat.Panel()
        .title(title)
        .description(text)
        .datasource(SOURCE)
        .span(4)
        .height(4)
        .with_target(query(f"{expr} or 0 * count({EVERYONE})").instant())
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .color_mode(styles.BigValueColorMode.BACKGROUND)
        .graph_mode(styles.BigValueGraphMode.NONE)
        .thresholds(colours)
        .mappings([_no_data()])
        .decimals(0)
    )


def _no_data() -> models.SpecialValueMap:
    result = models.ValueMappingResult(text="No workers", color="gray")
    return models.SpecialValueMap(
        options=models.DashboardSpecialValueMapOptions(match=models.SpecialValueMatch.NULL, result=result)
    )


def graph(title: str, text: str, unit: str, lines: dict[str, str]) -> timeseries.Panel:
    """`lines` maps each legend to its query."""
    return (
        timeseries.Panel()
        .title(title)
        .description(text)
        .datasource(SOURCE)
        .span(8)
        .height(8)
        .targets([query(expr, legend).range().ref_id(chr(65 + i)) for i, (legend, expr) in enumerate(lines.items())])
        .unit(unit)
        .min(0)
        .legend(common.VizLegendOptions().show_legend(True).placement(styles.LegendPlacement.BOTTOM))
        .tooltip(common.VizTooltipOptions().mode(styles.TooltipDisplayMode.MULTI).sort(styles.SortOrder.DESCENDING))
    )


def listing(title: str, text: str, expr: str, columns: Sequence[str]) -> table.Panel:
    """One row for each series, with the worker's name first."""
    columns = ["worker", *columns]
    options = {
        "excludeByName": {"Time": True, "Value": True},
        "indexByName": {column: i for i, column in enumerate(columns)},
    }
    return (
        table.Panel()
        .title(title)
        .description(text)
        .datasource(SOURCE)
        .height(7)
        .with_target(query(f"group by ({', '.join(columns)}) ({named(expr)})").instant().format(PromQueryFormat.TABLE))
        .with_transformation(models.DataTransformerConfig(id_val="organize", options=options))
    )


def overview() -> list[stat.Panel | table.Panel]:
    alarm, caution = steps("green", 1, "red"), steps("green", 1, "orange")
    down = select("up") + " == 0"
    seen = upstream("context_len", form="last_over_time({}[1h])")
    labelled = select("up", 'sglang_role!=""')  # by the chart, even if it has never answered
    # A worker with a status port is two targets under one instance.
    silent = workers(f"{labelled} == 0 or ({down} and on ({', '.join(FILTERS)}) {seen})")
    return [
        tile(
            "Workers protected",
            "Of the workers that answer scrapes, the share that report every protection asked of them as active, "
            "and are not lenient.",
            f"floor(100 * {workers(PROTECTED)} / count({EVERYONE}))",
            steps("red", 100, "green"),
        ).unit("percent"),
        tile("Without the guard", "Workers with SGLang's metrics but not the guard's.", workers(UNGUARDED), alarm),
        tile(
            "Lenient",
            "Workers on which a protection finds faults and lets some through, those without the ownership ledger, "
            "and decodes with held pages or the write check off.",
            workers(LENIENT),
            caution,
        ),
        tile(
            "Protection unavailable",
            "Workers on which a protection is asked for and is not in effect. /guard/status gives the reason.",
            workers(UNAVAILABLE),
            alarm,
        ),
        tile(
            "One tenant seen",
            "Workers whose recent requests were all of one tenant. If you serve several, they are not kept apart: "
            "behind a gateway with one key for all, have it set x-request-id-tenant.",
            workers(f"{guard('single_tenant')} == 1"),
            steps("green", 1, "blue"),
        ),
        tile("Not answering", "Workers whose scrape fails: loading, down or unreachable.", silent, caution),
        tile(
            "Short pools",
            "Workers whose pool cannot hold the context, including those that clamp.",
            workers(f"({CAPACITY_OVER_CONTEXT}) < 1"),
            caution,
        ).span(6),
        tile(
            "Hand-offs refused",
            "In this time range. The guard stopped these before the first token.",
            events(guard("rejections_total", BAD_HANDOFF)),
            caution,
        ).span(6),
        tile(
            "Bad hand-offs served",
            "In this time range. A check that only observes objected: the answer may hold another tenant's text.",
            events(guard("would_reject_total", BAD_HANDOFF)),
            alarm,
        ).span(6),
        tile(
            "Unverified hand-offs",
            "In this time range. Accepted without a receipt.",
            events(guard("handoffs_total", 'result="unverified"')),
            caution,
        ).span(6),
        listing(
            "Workers",
            "The versions and settings of each worker.",
            f'{GUARDED} or label_replace({UNGUARDED}, "mode", "NO GUARD", "", "")',
            ("namespace", "job", "role", "version", "sglang_version", "mode", "pool", "receipts", "tenant_source"),
        ).span(15),
        listing(
            "Protections not in effect",
            "Each protection that is asked for and that its worker does not report as active.",
            NOT_IN_EFFECT,
            ("job", "protection", "state"),
        ).span(9),
    ]


def handoffs() -> list[timeseries.Panel]:
    return [
        graph(
            "Hand-offs by result",
            "Only `verified` passed every check. Health checks and warm-ups are `skipped`.",
            "reqps",
            {"{{result}}": totals("result", "handoffs_total")},
        ),
        graph(
            "Rejections by reason",
            "Both legs count theirs. An observed objection stopped nothing.",
            "reqps",
            {
                "{{reason}}": totals("reason", "rejections_total"),
                "{{reason}} (observed)": totals("reason", "would_reject_total"),
            },
        ),
        graph(
            "KV digests by result",
            "With --guard-kv-digest on. Only `verified` means that the bytes matched.",
            "reqps",
            {"{{result}}": totals("result", "kv_digests_total")},
        ),
        graph(
            "Write checks by result",
            "Hand-offs, restores and loads. `unwritten` means that a copy missed bytes.",
            "reqps",
            {"{{result}}": totals("result", "write_checks_total")},
        ).span(12),
        graph(
            "PD queues",
            "Requests at each stage of the hand-off. With TP or PP, each rank that reports is counted.",
            "short",
            {
                f"{role} {queue}": f"sum{upstream(f'num_{role}_{queue}_queue_reqs')}"
                for role, queues in {"prefill": ("bootstrap", "inflight"), "decode": ("prealloc", "transfer")}.items()
                for queue in queues
            },
        ).span(12),
        graph(
            "Held pages",
            "Pages of ended requests that a prefill may still write, on the fullest rank.",
            "short",
            {
                "{{worker}}": named(f"max without (rank) ({guard('held_pages')})"),
                "lowest limit": f"min({guard('held_pages_limit')})",
            },
        ).span(12),
        graph(
            "Holds by outcome",
            "How holds ended. After `timed_out`, pages were reused that prefill might still have written.",
            "ops",
            {"{{outcome}}": totals("outcome", "holds_total")},
        ).span(12),
    ]


def ownership() -> list[timeseries.Panel]:
    return [
        graph(
            "Forward passes checked",
            "By the ownership ledger. A worker that answers requests and checks none is not protected.",
            "ops",
            {"{{worker}}": named(rate(guard("ownership_steps_total")))},
        ).span(12),
        graph(
            "Requests computed again, and repairs",
            "After a slip in SGLang's bookkeeping (`ownership`) or a lost copy (`write_check`). A repair empties the "
            "prefix cache.",
            "ops",
            {
                "{{reason}}": totals("reason", "recomputed_total"),
                "repairs": f"sum({rate(guard('ownership_repairs_total'))})",
            },
        ).span(12),
    ]


def pools() -> list[timeseries.Panel]:
    def tokens(name: str) -> str:
        return "sum" + upstream(f"{name}_tokens_total", 'engine_type!="decode"', form=rate("{}"))

    buckets = f"sum by (step, le) ({rate(guard('step_seconds_bucket'))})"
    return [
        graph(
            "Pool against context",
            "The longest request that each pool admits, as a share of the context. Below 100% the pool is short.",
            "percentunit",
            {"{{worker}}": named(CAPACITY_OVER_CONTEXT)},
        )
        .thresholds(steps("red", 1, "transparent"))
        .thresholds_style(common.GraphThresholdsStyleConfig().mode(styles.GraphThresholdsStyleMode.AREA))
        .span(12),
        graph(
            "The guard's own latency",
            "Time in one step. Receipts are sampled.",
            "s",
            {f"{{{{step}}}} p{p}": f"histogram_quantile({p / 100}, {buckets})" for p in (50, 99)},
        ).span(12),
        graph(
            "Cache hits",
            "Prompt tokens that prefill and ordinary workers found in the prefix cache.",
            "percentunit",
            {"cached": f"({tokens('cached')} or vector(0)) / ({tokens('prompt')} > 0)"},
        ).span(12),
        graph(
            "Requests by tenant identity",
            "By default, anonymous requests share one cache. With an explicit tenant source they share with nobody.",
            "reqps",
            {"{{identity}}": totals("identity", "tenant_requests_total")},
        ).span(12),
    ]


def render() -> str:
    board = (
        dashboard.Dashboard("SGLang guard")
        .uid("sglang-guard")
        .tags(["sglang"])
        .time("now-6h", "now")
        .refresh("1m")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
    )
    for i, label in enumerate(FILTERS):
        matchers = ['__name__=~"sglang[:_]context_len"', *(f'{outer}=~"${outer}"' for outer in FILTERS[:i])]
        board.with_variable(
            dashboard.QueryVariable(label)
            .datasource(SOURCE)
            .query(f"label_values({{{', '.join(matchers)}}}, {label})")
            .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
            .sort(models.VariableSort.ALPHABETICAL_ASC)
            .multi(True)
            .include_all(True)
            .all_value(".*")  # also where the label is absent
            .current(models.VariableOption(text="All", value="$__all"))
        )
    rows: dict[str, Sequence[Builder[models.Panel]]] = {
        "Is every worker protected, and did anything go wrong?": overview(),
        "Hand-offs": handoffs(),
        "Ownership": ownership(),
        "Pools, cache and cost": pools(),
    }
    for title, panels in rows.items():
        board.with_row(dashboard.Row(title))
        for panel in panels:
            board.with_panel(panel)
    built = board.build()
    for number, placed in enumerate(built.panels or (), 1):
        placed.id_val = number
    return json.dumps(built, cls=JSONEncoder, indent=2, sort_keys=True) + "\n"


if __name__ == "__main__":
    OUTPUT.write_text(render(), encoding="utf-8")
