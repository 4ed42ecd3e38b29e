"""The study of how many agents each policy carries, and of which part of the last policy does the work."""

import math
from typing import Any

import altair as alt
import polars as pl

from cascade import catalog
from cascade.charts import marks
from cascade.charts.labels import duration, percent, ratio
from cascade.charts.marks import Chart
from cascade.figures import agents
from cascade.figures.capacities import TUNED_S, Case, capacities, cases_of, geometric_mean, lasting
from cascade.figures.recipe import USUAL_TARGETS, Numbers, Recipe, span
from cascade.figures.runs import over_seeds
from cascade.figures.setup import Setup
from cascade.runs.tuning import TUNED_FIELDS
from cascade.scenario import Scenario
from cascade.scheduler.early_loads import by_the_median_gap, to_end_together
from cascade.scheduler.policies import Policy, get_policy, register_policy

_TIERS: dict[str, dict[str, Any]] = {
    "HBM alone": {"dram_gb": 0, "nvme_gb": 0},
    "with DRAM": {"nvme_gb": 0},
    "with DRAM and NVMe": {},
}
_TTFT_S, _TPOT_S = 30, 0.05
_SERVER = {"chunk_size": 2048, "max_batch_size": 256, "default_router": "load-aware"}  # where tuning starts
_PARTS = {
    "its router": ("route",),
    "its order and tiers": ("order", "tier", "victim"),
    "its step sizes": ("chunk_size",),
    "its eviction order": ("evict",),
    "its holds": ("retain", "evict"),
}
_ADDITIONS: dict[str, Any] = {"prefetch": by_the_median_gap, "overlap": to_end_together}
_CONDITIONS: dict[str, dict[str, Any]] = {
    "as it runs in vLLM": {"live_limits": True},
    "predicting steps 20% too short": {"estimator_bias": 0.8},
    "predicting steps 20% too long": {"estimator_bias": 1.2},
    "with oracle eviction (no server can)": {"oracle_eviction": True},
}


class Agents(Recipe):
    name = "study_agents"
    title = "Study. How many agents does each policy carry, and why?"
    own_load = "at each tuned policy's service capacity"
    own_targets = (
        f"Targets: by default {_TTFT_S} s and {duration(_TPOT_S)} for sessions, and otherwise {USUAL_TARGETS}."
    )

    def adapt(self, setup: Setup) -> Setup:
        return setup.model_copy(update={"backend": "native"})

    def own_clusters(self, setup: Setup) -> str:
        return (
            f"Sessions run on a cluster of {_instances(setup)}, by default with targets of {_TTFT_S} s and "
            f"{duration(_TPOT_S)}, and their capacity is how many are under way. The agents' sessions that outgrow "
            f"{agents.MOST_TOKENS:,} tokens are left out. Any other trace runs on its usual cluster."
        )

    def own_window(self, setup: Setup) -> str:
        window_s = lasting(setup, TUNED_S).overrides["duration_s"] or math.inf
        start = "Quick: sessions" if setup.quick else "Sessions"
        return f"{start} for {agents.run_s(setup):,g} s, and {window_s:,g} s of any other trace"

    def tabulate(self, setup: Setup) -> Numbers:
        table = capacities(setup, _cases(setup), variants=_variants(setup.policies[-1]))
        table = table.rename({"capacity_load": "capacity"}).with_columns(policy=pl.col("variant_of"))
        by = [*Case._fields, "policy", "variant", *TUNED_FIELDS]
        gains = over_seeds(table, by, "capacity", "capacity_ratio", "bound_share", "ttft_p99_s", logarithmic=True)
        costs = over_seeds(table, by, "prefix_hit_rate", "tpot_p99_s", "worst_class_violation_rate", "lost_rate")
        return Numbers(gains.join(costs, by, maintain_order="left"))

    def draw(self, numbers: Numbers, setup: Setup) -> Chart:
        case = pl.concat_str("trace", pl.col("change").replace("", None), separator=", ", ignore_nulls=True)
        name = pl.when(variant="").then("policy").otherwise("variant")
        table = numbers.table.with_columns(case=case, name=name)
        gain = marks.times(f"Service capacity ÷ tuned {setup.baseline}")

        def panels(rows: pl.DataFrame, field: str, x: dict[str, Any]) -> Chart:
            names = rows["name"].unique(maintain_order=True).to_list()
            bars = marks.policy_rows(field, x, setup.policies, row=marks.row_of("name", names))
            layers = alt.layer(bars, marks.level(1, vertical=True))
            return marks.panels(layers, rows, "case", 190, 20 * len(names), down=("model",))

        whole = table.filter(variant="")
        return alt.vconcat(
            panels(whole, "capacity_ratio", gain),
            panels(whole, "bound_share", marks.percent("Share of the bound on any policy")),
            panels(table.filter(policy=setup.policies[-1]), "capacity_ratio", gain),
        )

    def conclude(self, table: pl.DataFrame, setup: Setup) -> str:
        subject, sentences = setup.policies[-1], []
        for (trace,), rows in table.partition_by("trace", as_dict=True).items():
            means = rows.group_by("policy", "variant", maintain_order=True).agg(geometric_mean("capacity_ratio"))
            gains = {
                (name, variant): "undefined" if gain is None else ratio(gain) for name, variant, gain in means.rows()
            }
            own = rows.filter(policy=subject, variant="")
            sentences.append(
                f"On {trace}, as a geometric mean, service capacity against tuned {setup.baseline} is "
                f"{'; '.join(f'{gain} under {name}' for (name, variant), gain in gains.items() if not variant)}. "
                f"{subject} reaches {span(own['bound_share'], percent)} of the bound, with a p99 TTFT of "
                f"{span(own['ttft_p99_s'], duration)}. It has "
                f"{'; '.join(f'{gain} {variant}' for (_, variant), gain in gains.items() if variant)}."
            )
        return " ".join(sentences)


def _instances(setup: Setup) -> int:
    return min(
        int(setup.overrides.get("instances", 1 if setup.quick else agents.MOST_INSTANCES)), agents.MOST_INSTANCES
    )


def _cases(setup: Setup) -> dict[Case, Scenario]:
    """Sessions run with each set of tiers, and any other trace as in the study of service capacity."""
    cases: dict[Case, Scenario] = {}
    for trace in setup.traces:
        one = setup.model_copy(update={"traces": (trace,)})
        if trace != catalog.AGENTIC and setup.overrides.get("arrivals") != "sessions":
            cases |= cases_of(lasting(one, TUNED_S))
            continue
        targets = {"slo": {"default": {"ttft_s": _TTFT_S, "tpot_s": _TPOT_S}}}
        usual = {**_SERVER, **targets, "instances": _instances(setup), "duration_s": None}
        one = one.model_copy(update={"overrides": usual | setup.overrides})
        for model in setup.models:
            played = agents.with_clients(setup, one.scenario(model, trace))
            cases |= {Case(model, trace, name): played.replace(**tiers) for name, tiers in _TIERS.items()}
    return cases


def _variants(subject: str) -> dict[str, dict[str, Any]]:
    """The fields that make each. A part that the policy does not have is left out."""
    own, stock = get_policy(subject), Policy()
    policies = {
        f"without {part}": own.replace(**{hook: getattr(stock, hook) for hook in hooks})
        for part, hooks in _PARTS.items()
    }
    policies |= {f"with {hook}": own.replace(**{hook: function}) for hook, function in _ADDITIONS.items()}
    variants = {}
    for label, policy in policies.items():
        if policy != own:
            register_policy(name := f"{subject}+{label.replace(' ', '-')}", policy)
            variants[label] = {"policy": name}
    return variants | _CONDITIONS
