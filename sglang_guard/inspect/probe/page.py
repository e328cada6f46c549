"""The HTML report: one file, with no script and nothing to fetch."""

from __future__ import annotations

import html
import math
from collections.abc import Mapping, Sequence
from typing import Any

from sglang_guard import __version__
from sglang_guard.inspect.findings import FORMAT, Finding, printable, verdict
from sglang_guard.inspect.probe.cache import FOREIGN, FRESH, OWN

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2328; background: #fff; max-width: 62rem; margin: 2rem auto;
       padding: 0 1rem }
h1 { font-size: 1.5rem } h2 { font-size: 1.15rem; margin-top: 2rem }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 0 1rem } dt, figcaption { color: #59636e }
dd { margin: 0 } dd, td:last-child { overflow-wrap: anywhere }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: .5rem .75rem .5rem 0; border-top: 1px solid #d1d9e0 }
td p { margin: .25rem 0 0 } figure { margin: 0 } svg { width: 100%; max-width: 48rem; font-size: 13px }
.result { padding: .1em .5em; border-radius: .3em; white-space: nowrap; font-weight: 600; background: #eaeef2 }
.pass { background: #d3f5db; color: #0f5323 } .finding { background: #b3261e; color: #fff }
.inconclusive { background: #fff1b8; color: #5c4400 }
@media (min-width: 40rem) { td:nth-child(2) { white-space: nowrap } }
"""
# Colour, dashes and label. The dashes tell the lines apart in print and without colour vision.
_LINES = {
    OWN: ("#0072b2", "none", "own prefix"),
    FOREIGN: ("#d55e00", "7 3", "foreign prefix"),
    FRESH: ("#57606a", "2 3", "fresh prefix"),
}
_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 730, 40, 290


def render(findings: Sequence[Finding], run: Mapping[str, Any]) -> str:
    facts = {
        "Service": run["url"],
        "Model": run["model"] or "unknown",
        "Started": run["started"],
        "Sent": f"{run['requests']:,} requests and {run['tokens']:,} tokens in {run['seconds']:.0f} s",
        "Version": __version__,
    }
    times = next((each.data["first_token_ms"] for each in findings if "first_token_ms" in each.data), None)
    result = verdict(findings).value
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="sglang-guard-format" content="{FORMAT}">
<title>sglang-guard probe: {result}</title>
<style>{_STYLE}</style>
<h1>sglang-guard probe {_badge(result)}</h1>
<dl>{"".join(f"<dt>{name}</dt><dd>{_text(value)}</dd>" for name, value in facts.items())}</dl>
<table>
<tr><th>Result</th><th>Check</th><th>Detail</th></tr>
{"".join(map(_row, findings))}</table>
{_figure(times) if times else ""}
</html>
"""


def _text(value: object) -> str:
    return html.escape(printable(value))


def _badge(result: str) -> str:
    return f'<span class="result {result.replace(" ", "-")}">{result}</span>'


def _row(finding: Finding) -> str:
    remedy = f"<p><b>Remedy:</b> {_text(finding.remedy)}</p>" if finding.remedy else ""
    cells = (_badge(finding.result.value), _text(finding.check), _text(finding.detail) + remedy)
    return f"<tr>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>\n"


def _ticks(times: Sequence[float]) -> list[float]:
    """Round numbers around all but the slowest few, which would squeeze the rest into a corner."""
    ordered = sorted(times)
    low, high = ordered[0], max(ordered[len(ordered) * 97 // 100], ordered[0] + 1)
    power = 10 ** math.floor(math.log10((high - low) / 8))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if 8 * power * factor >= high - low)
    return [step * number for number in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _figure(times: Mapping[str, Sequence[float]]) -> str:
    ticks = _ticks([value for values in times.values() for value in values])

    def x(milliseconds: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (milliseconds - ticks[0]) / (ticks[-1] - ticks[0]), 1)

    def y(share: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * share, 1)

    shapes = []
    for tick in ticks:
        shapes.append(f'<path d="M{x(tick)} {_TOP}V{_BOTTOM}" stroke="#e4e8ec"/>')
        shapes.append(f'<text x="{x(tick)}" y="{_BOTTOM + 20}" text-anchor="middle">{tick:,g}</text>')
    for share in (0, 0.25, 0.5, 0.75, 1):
        shapes.append(f'<path d="M{_LEFT} {y(share)}H{_RIGHT}" stroke="#e4e8ec"/>')
        shapes.append(f'<text x="{_LEFT - 8}" y="{y(share) + 4}" text-anchor="end">{share:.0%}</text>')
    for number, (kind, (colour, dashes, label)) in enumerate(_LINES.items()):
        shown = sorted(value for value in times[kind] if value <= ticks[-1])
        steps = "".join(f"H{x(value)}V{y(rank / len(times[kind]))}" for rank, value in enumerate(shown, 1))
        pen, key = f'fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}"', _LEFT + 160 * number
        shapes.append(f'<path d="M{_LEFT} {_BOTTOM}{steps}H{_RIGHT}M{key} 16h30" {pen}/>')
        shapes.append(f'<text x="{key + 38}" y="20">{label}</text>')
    shapes.append(f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_BOTTOM + 42}" text-anchor="middle">milliseconds</text>')
    return f"""<h2>Time to first token</h2>
<figure>
<svg viewBox="0 0 760 340" role="img" aria-label="Distribution of the time to first token">{"".join(shapes)}</svg>
<figcaption>The share of requests that were answered within each time. With separate caches, only the own line lies to
the left of the fresh one. With a shared cache, the foreign line does too.</figcaption>
</figure>"""
