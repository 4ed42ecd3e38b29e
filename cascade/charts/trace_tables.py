"""Tables of what a trace holds."""

from typing import Any

from cascade.charts import labels as numbers
from cascade.charts.labels import short_name
from cascade.charts.tables import Page, Row
from cascade.traces import describing
from cascade.traces.describing import hit_rate_by_cache_size
from cascade.traces.prefix_tree import Integers
from cascade.traces.trace import DEFAULT_CLASS, Trace

_GROUPS = ("sessions", "subagents")
_MOST_GROUPS = 8
_SPELLS = 12
_MOST_SIZES = 12
_BAR_WIDTH = 30


def pages_of(trace: Trace) -> list[Page]:
    """Lengths; and the rate over time and the hit rate against cache size, where the trace has those."""
    return [page for page in (_lengths(trace), _rate(trace), _hit_rate(trace)) if page.sections[0]]


def details(trace: Trace) -> dict[str, Any]:
    """The same, for a program."""
    keys = [f"p{rank}" for rank in describing.PERCENTILES]
    return {
        "input_percentiles": dict(zip(keys, describing.length_percentiles(trace.input_tokens), strict=True)),
        "output_percentiles": dict(zip(keys, describing.length_percentiles(trace.output_tokens), strict=True)),
        "rate_over_time": describing.rate_over_time(trace, _SPELLS).to_dicts(),
        "hit_rate_by_cache_size": hit_rate_by_cache_size(trace).to_dicts(),
    }


def _lengths(trace: Trace) -> Page:
    def row(label: str, members: Any) -> Row:
        sides = (trace.input_tokens[members], trace.output_tokens[members])
        lengths = [" / ".join(map(numbers.count, describing.length_percentiles(tokens))) for tokens in sides]
        return Row(label, [numbers.count(len(sides[0])), *lengths])

    def rows(kind: str, index: Integers, names: tuple[str, ...]) -> list[Row]:
        shown = describing.busiest(index, names, _MOST_GROUPS)
        heading = f"By {kind}" + (f": the busiest of {len(names):,}" if len(names) > _MOST_GROUPS else "")
        return [Row(heading, [""] * 3), *(row(f"  {name}", index == number) for name, number in shown.items())]

    groups = [
        rows("class", trace.class_index, trace.class_names) if trace.class_names != (DEFAULT_CLASS,) else [],
        rows("tenant", trace.tenant_index, trace.tenant_names) if trace.tenant_index is not None else [],
    ]
    columns = ["Requests", "Input tokens", "Output tokens"]
    longest = f"{trace.input_tokens.max():,} and {trace.output_tokens.max():,}"
    note = f"Lengths are p50 / p95 / p99. The longest input and output are {longest}."
    sections = [[row("All", slice(None))], *filter(None, groups)]
    return Page(_heading(trace), columns, sections, [note])


def _heading(trace: Trace) -> list[str]:
    summary = trace.summary
    span = f"over {numbers.duration(trace.duration_s)}" if trace.has_arrivals else "without arrivals"
    reuse = "no hashes, so no reuse"
    if trace.block_size:
        blocks = f"block size {trace.block_size:,}; " if trace.block_size > 1 else ""
        reuse = f"{blocks}ideal hit rate {numbers.percent(summary['ideal_hit_rate'])}"
    if summary["logged_hit_rate"] is not None:
        reuse += f"; logged hit rate {numbers.percent(summary['logged_hit_rate'])}"
    groups = [f"{summary[key]:,} {key if summary[key] > 1 else key[:-1]}" for key in _GROUPS if summary[key]]
    return [
        f"{short_name(trace.name, trace.stand_in)}: {len(trace):,} requests {span}",
        f"Format {trace.format}; {trace.skipped:,} rows skipped; {reuse}",
        f"{summary['input_tokens']:,} input and {summary['output_tokens']:,} output tokens",
        *([" with ".join(groups)] if groups else []),
    ]


def _rate(trace: Trace) -> Page:
    spells = describing.rate_over_time(trace, _SPELLS)
    peak = max(spells["qps"], default=0)
    rows = [
        Row(
            f"from {numbers.duration(start_s) if start_s else 0}",
            [f"{qps:,.3g}" if qps < 999.5 else f"{qps:,.0f}", _bar(qps / peak)],
        )
        for start_s, _, qps in spells.iter_rows()
    ]
    return Page(["Rate over time"], ["Requests a second", ""], [rows], [])


def _hit_rate(trace: Trace) -> Page:
    sizes = hit_rate_by_cache_size(trace).tail(_MOST_SIZES)
    rows = [Row(f"{tokens:,} tokens", [numbers.percent(rate), _bar(rate)]) for tokens, rate in sizes.iter_rows()]
    note = "One LRU cache of prompts, for the whole cluster."
    return Page(["Hit rate against cache size"], ["Hit rate", ""], [rows], [note])


def _bar(share: float) -> str:
    return ("█" * round(share * _BAR_WIDTH)).ljust(_BAR_WIDTH, "·")
