"""Numbers and settings as people read them."""

from pathlib import Path
from typing import Any

from cascade.errors import printable
from cascade.result import CAVEATS, MOST_LOST, RuleName, RunRecord, Thresholds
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


def duration(seconds: float) -> str:
    if abs(seconds) < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    return f"{seconds:.3g} s" if seconds < 999.5 else f"{seconds:,.0f} s"


def latency_label(key: str) -> str:
    metric, rank, _ = key.split("_")
    return f"{metric.upper()}, {rank}"


STAND_IN = "synthetic trace"
MOST_CLASSES = 8  # that are listed


def short_name(name: str, is_stand_in: bool) -> str:
    return printable(Path(name).name) + (f" ({STAND_IN})" if is_stand_in else "")


def trace_name(name: str, is_stand_in: bool, scenario: Scenario) -> str:
    changes = {
        f"from {scenario.start_s:g} s": scenario.start_s > 0,
        f"{100 * scenario.sample:g}% sample": scenario.sample < 1,
        f"resampled with seed {scenario.seed}": scenario.resample,
        f"lengths × {scenario.length_scale:g}": scenario.length_scale != 1,
    }
    return ", ".join([short_name(name, is_stand_in), *(change for change, is_made in changes.items() if is_made)])


def trace_label(result: RunRecord) -> str:
    return trace_name(result.summary["trace"], result.summary["stand_in"], result.scenario)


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
        f"{name} {duration(slo['ttft_s'])} and {duration(slo['tpot_s'])}" for name, slo in provenance["slo"].items()
    ]
    return f"TTFT and TPOT targets: {'; '.join(targets[:MOST_CLASSES])}."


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
    return f"{trace_label(result)}, {deployment_label(result)}"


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
