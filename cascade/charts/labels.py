"""Numbers and settings as people read them."""

import itertools
import math
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cascade import catalog
from cascade.errors import printable
from cascade.result import (
    CAVEATS,
    DERIVED,
    FALLBACK,
    FROM_PAPER,
    FROM_TRACE,
    GIVEN,
    MOST_LOST,
    RuleName,
    RunRecord,
    Thresholds,
)
from cascade.scenario import Scenario
from cascade.traces.sessions import DECODE_TOKENS_PER_S, PREFILL_TOKENS_PER_S


def percent(fraction: float) -> str:
    return "<0.1%" if 0 < fraction < 0.0005 else f"{fraction:.1%}"


def ratio(factor: float) -> str:
    return f"{factor:.2f}×" if factor < 99.5 else f"{factor:,.0f}×"


def index(value: float) -> str:
    return f"{value:.3f}"


def count(value: float) -> str:
    return f"{value:,.0f}"


def rate(per_s: float) -> str:
    return f"{per_s:.3g}" if per_s < 999.5 else count(per_s)


def duration(seconds: float) -> str:
    if abs(seconds) < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    return f"{seconds:.3g} s" if seconds < 999.5 else f"{seconds:,.0f} s"


def latency_label(key: str) -> str:
    metric, rank, _ = key.split("_")
    return f"{metric.upper()}, {rank}"


STAND_IN = "synthetic trace"
MOST_CLASSES = 8  # that are listed
ORIGINS = {
    GIVEN: "as given",
    FROM_TRACE: "from the trace",
    FROM_PAPER: "from the paper's Table III",
    FALLBACK: "held by fallback_slo, in place of derived ones",
    DERIVED: "derived, not given",
}


def short_name(name: str, is_stand_in: bool) -> str:
    return printable(Path(name).name) + (f" ({STAND_IN})" if is_stand_in else "")


def trace_name(name: str, is_stand_in: bool, scenario: Scenario, provenance: dict[str, Any]) -> str:
    changes = {
        _window(scenario, provenance.get("trace_duration_s")): True,
        f"{100 * scenario.sample:g}% sample": scenario.sample < 1,
        f"resampled with seed {scenario.seed}": scenario.resample,
        f"lengths × {scenario.length_scale:g}": scenario.length_scale != 1,
    }
    made = (change for change, is_made in changes.items() if change and is_made)
    return ", ".join([short_name(name, is_stand_in), *made])


def _window(scenario: Scenario, whole_s: float | None) -> str:
    """Empty if it is the whole trace. Older results do not say how long that is."""
    start_s, end_s = scenario.start_s, scenario.start_s + (scenario.duration_s or math.inf)
    is_cut_short = end_s < math.inf and (not whole_s or end_s <= whole_s)
    of_whole = f" of {duration(whole_s)}" if whole_s else ""
    if is_cut_short:
        return f"cut to {f'{start_s:,g} to' if start_s else 'the first'} {end_s:,g} s{of_whole}"
    return f"from {start_s:,g} s{of_whole}" if start_s else ""


def traffic(summary: dict[str, Any], scenario: Scenario) -> str:
    """How many requests were measured, how fast they came, and for how long."""
    window_s = summary.get("arrival_window_s", summary["window_s"])
    if scenario.arrivals == "sessions":
        pace = f"in {summary['sessions']:,} sessions"
        pace += f", {scenario.concurrency:,} at a time" if scenario.concurrency else ""
    elif scenario.concurrency:
        pace = f"from {scenario.concurrency:,} closed-loop clients"
    else:
        pace = f"at {rate(summary['requests'] / window_s)} a second"
    load = f" (load {scenario.load:g})" if scenario.load else ""
    warmup = f" after a warm-up of {duration(scenario.warmup_s)}" if scenario.warmup_s else ""
    return f"{summary['requests']:,} requests {pace}{load}, over {duration(window_s)}{warmup}"


def workload_label(summary: dict[str, Any], scenario: Scenario, provenance: dict[str, Any]) -> str:
    return f"{trace_name(summary['trace'], summary['stand_in'], scenario, provenance)}: {traffic(summary, scenario)}"


def cluster_name(scenario: Scenario, provenance: dict[str, Any]) -> str:
    if "served_model" in provenance:
        return printable(f"{provenance['served_model']}, simulated from {Path(scenario.hardware).name}")
    return printable(f"{scenario.model} on {scenario.hardware}")


def parallelism(scenario: Scenario) -> str:
    widths = {"DP": scenario.attention_dp, "EP": scenario.expert_parallel}
    return " ".join(
        [f"TP{scenario.tensor_parallel}", *(f"{name}{width}" for name, width in widths.items() if width > 1)]
    )


def settings_label(scenario: Scenario, provenance: dict[str, Any]) -> str:
    """To follow a cluster's name. A measured server's settings are its own."""
    if {"live", "served_model"} & provenance.keys():
        return ""
    preset = ", vLLM's defaults" if scenario.preset == "vllm" else ""
    drafts = (
        f", {scenario.draft_tokens} draft token{'s' * (scenario.draft_tokens > 1)}" if scenario.draft_tokens else ""
    )
    return f", {parallelism(scenario)}, {provenance['weights']} weights, {scenario.kv_dtype} KV{drafts}{preset}"


def size_label(scenario: Scenario) -> str:
    if not scenario.prefill_instances:
        return f"{scenario.instances} together"
    return f"{scenario.prefill_instances} prefill + {scenario.instances} decode"


def sized_cluster(scenario: Scenario, provenance: dict[str, Any]) -> str:
    size = f"{size_label(scenario)}," if scenario.prefill_instances else f"{scenario.instances} ×"
    return f"{size} {cluster_name(scenario, provenance)}"


def prefill_instance_label(scenario: Scenario, provenance: dict[str, Any]) -> str:
    pool, weights = scenario.prefill_pool, provenance["prefill_weights"]
    return printable(f"{pool.hardware}, {parallelism(pool)}, {weights} weights, chunks of {pool.chunk_size:,} tokens")


def prefill_pool_lines(scenario: Scenario, provenance: dict[str, Any]) -> list[str]:
    if "prefill_weights" not in provenance:
        return []
    return [f"Prefill pool: {scenario.prefill_instances} × {prefill_instance_label(scenario, provenance)}"]


def targets_note(provenance: dict[str, Any]) -> str:
    targets = [
        f"{name} {duration(slo['ttft_s'])} and {duration(slo['tpot_s'])}"
        for name, slo in itertools.islice(provenance["slo"].items(), MOST_CLASSES)
    ]
    return printable(" ".join([f"TTFT and TPOT targets: {'; '.join(targets)}.", *_origins(provenance)]))


def _origins(provenance: dict[str, Any]) -> Iterator[str]:
    """Older results do not say."""
    origins = provenance.get("slo_origins", {})
    for origin, words in ORIGINS.items():
        ttft, tpot = ([name for name, of in origins.items() if of[key] == origin] for key in ("ttft_s", "tpot_s"))
        groups = {"TTFT and TPOT": ttft} if ttft == tpot else {"TTFT": ttft, "TPOT": tpot}
        parts = [kind + _of_classes(names, len(origins)) for kind, names in groups.items() if names]
        if parts:
            yield f"They are {words}." if parts == ["TTFT and TPOT"] else f"{'; '.join(parts)}: {words}."


def _of_classes(names: list[str], among: int) -> str:
    if len(names) == among:
        return ""
    return f" of {', '.join(names) if len(names) <= MOST_CLASSES else f'{len(names):,} classes'}"


def with_held_origins(provenance: dict[str, Any], base: Scenario) -> dict[str, Any]:
    """For a run that was held to the base's targets through `fallback_slo`: where those really came from."""
    in_paper = catalog.shipped("paper")["slos"].get(base.model, {}).get("ttft_s", ())

    def first(name: str, origin: str) -> str:
        if origin != FALLBACK or base.fallback_slo:
            return origin
        return FROM_PAPER if name in in_paper else DERIVED

    origins = provenance["slo_origins"].items()
    return {**provenance, "slo_origins": {name: {key: first(name, of[key]) for key in of} for name, of in origins}}


def wrapped(*lines: str, width: int = 110) -> list[str]:
    """For a chart's subtitle."""
    return [part for line in lines for part in textwrap.wrap(line, width)]


def rule_sentence(rule: RuleName, thresholds: Thresholds) -> str:
    overall, by_length = (f"{100 * share:.4g}%" for share in thresholds)
    if rule == "fair":
        return f"The fair rule: {overall} of all requests meet their SLO, and {by_length} in every bin of input length."
    return (
        f"The service rule: {overall} of every class meet their SLO, {by_length} in every bin of input length, and at "
        f"most {MOST_LOST:.0%} of requests are lost."
    )


def growing_queue(summary: dict[str, Any]) -> str | None:
    if not (growth := summary.get("queue_growth_per_s")):
        return None
    return (
        f"The queue is still growing when the trace ends, by {max(1, 60 * growth):,.0f} requests a minute. It drains "
        "only because arrivals stop, so longer traffic at this rate would fare worse."
    )


def deployment_label(result: RunRecord) -> str:
    if "live" in result.provenance:
        return printable(f"{result.provenance['live']['model']}, measured on a running vLLM")
    backend = ", simulated by Vidur" if "vidur" in result.provenance["versions"] else ""
    return sized_cluster(result.scenario, result.provenance) + backend


def setting(result: RunRecord) -> str:
    """All that a result covers: its traffic, its cluster and its targets."""
    workload = workload_label(result.summary, result.scenario, result.provenance)
    return f"{workload}. {deployment_label(result)}. {targets_note(result.provenance)}"


def assumptions(provenance: dict[str, Any], is_stand_in: bool) -> list[str]:
    notes = [f"This is a {STAND_IN} made from a few statistics, not recorded traffic."] if is_stand_in else []
    notes += [f"The trace reader {note}." for note in provenance["trace_notes"]]
    if replies := provenance.get("assumed_think_times"):
        notes.append(
            f"The log does not say when {replies:,} replies ended, so the think times after them assume "
            f"{PREFILL_TOKENS_PER_S:,} prompt tokens and {DECODE_TOKENS_PER_S} output tokens a second."
        )
    if provenance["assumed_figures"] and "live" not in provenance:
        notes.append(f"Assumed hardware figures: {', '.join(provenance['assumed_figures'])}.")
    if "live" not in provenance:
        if scaled := provenance.get("scaled_kernels"):
            notes.append(f"Scaled by a roofline from the nearest shape that was measured: {', '.join(scaled)}.")
        notes += [provenance[key] for key in ("slow_all_reduce", "speculation", "validation") if key in provenance]
    return notes + [provenance[caveat] for caveat in CAVEATS if caveat in provenance]
