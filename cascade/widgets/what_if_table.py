"""The what-if's table: what was run, each policy's figures, and when it fell behind."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import polars as pl

from cascade.charts import labels
from cascade.charts.result_tables import page_of
from cascade.charts.tables import Page, Row
from cascade.result import FALLBACK
from cascade.runs.simulation import Result
from cascade.scenario import Scenario, scenario_fields
from cascade.widgets.what_if_chart import NOW, PINNED, Run, by_arrival

_Columns = dict[str, tuple[str, Callable[[Any], str]]]

_COLUMNS: _Columns = {
    "Goodput, tokens/s": ("goodput_tokens_per_s", labels.count),
    "SLO violations": ("violation_rate", labels.percent),
    "Lost": ("lost_rate", labels.percent),
    "Jain's index": ("jain_index", labels.index),
    "TTFT, p50": ("ttft_p50_s", labels.duration),
    "TTFT, p99": ("ttft_p99_s", labels.duration),
    "TPOT, mean": ("tpot_mean_s", labels.duration),
    "Prefix hits": ("prefix_hit_rate", labels.percent),
}
_WHERE_PRESENT: _Columns = {
    "Sessions with a miss": ("session_violation_rate", labels.percent),
    "Bottleneck": ("bottleneck", str),
}
_BEHIND = 0.1  # of the requests in a stretch of time, as in the service rule
_NO_SETTINGS = {"policy", "slo", "fallback_slo"}


def headlines(runs: dict[str, Run], policies: tuple[str, ...], base: Scenario) -> Page:
    keys = {key for run in runs.values() for result in run.comparison.values() for key in result.summary}
    columns = _COLUMNS | {label: column for label, column in _WHERE_PRESENT.items() if column[0] in keys}

    def row(policy: str, label: str) -> Row:
        summary, indent = runs[label].comparison[policy].summary, "  " * (policy in runs[NOW].comparison)
        cells = ["–" if summary.get(key) is None else show(summary[key]) for key, show in columns.values()]
        return Row(policy if label == NOW else f"{indent}{policy}, pinned", cells)

    results = list(runs[NOW].comparison.values())
    whole = page_of(results)
    heading = [*whole.heading, _targets(results[0], base), *filter(None, map(_falling_behind, results))]
    if PINNED in runs:
        heading.append(_differences(results[0], next(iter(runs[PINNED].comparison.values())), base))
    rows = [row(policy, label) for policy in policies for label in runs if policy in runs[label].comparison]
    return Page(heading, list(columns), [rows], whole.notes[1:])


def _targets(result: Result, base: Scenario) -> str:
    is_held = any(FALLBACK in each.values() for each in result.provenance["slo_origins"].values())
    held = f" Those not given are for {Path(base.model).name} on {Path(base.hardware).name}, and stay fixed."
    return labels.targets_note(labels.with_held_origins(result.provenance, base)) + held * (
        is_held and not base.fallback_slo
    )


def _falling_behind(result: Result) -> str | None:
    behind = by_arrival(result).filter(pl.col("missed") > _BEHIND)
    if behind.is_empty():
        return None
    start_s, cause = behind.select("from_s", "cause").row(0)
    when = f"first pass {_BEHIND:.0%} after {start_s / 60:,.1f} min" if start_s else f"start above {_BEHIND:.0%}"
    return f"Under {result.scenario.policy}, violations {when}. Their commonest cause then is {cause}."


def _differences(now: Result, then: Result, base: Scenario) -> str:
    present, pinned = scenario_fields(now.scenario), scenario_fields(then.scenario)
    chosen = now.scenario.model_fields_set | then.scenario.model_fields_set
    changed = [
        f"{name} {'unset' if value in (None, {}) else Path(value).name if isinstance(value, str) else value}"
        for name, value in pinned.items()
        if name in chosen - _NO_SETTINGS and present[name] != value
    ]
    sentence = f"The pinned run had {', '.join(changed) or 'the same settings'}."
    has_other_targets: bool = now.provenance["slo"] != then.provenance["slo"]
    return sentence + f" Its {labels.targets_note(labels.with_held_origins(then.provenance, base))}" * has_other_targets
