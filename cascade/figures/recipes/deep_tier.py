"""Figure 4: one long prompt whose prefix lies in HBM, in DRAM or on NVMe."""

import altair as alt
import numpy as np
import polars as pl

from cascade.backends.experiment import prepare
from cascade.charts import marks
from cascade.charts.labels import count, duration
from cascade.charts.marks import Chart
from cascade.figures.recipe import IS_QWEN, Measures, Numbers, Recipe, by_policy, overall, span
from cascade.figures.setup import Setup
from cascade.progress import ignore_progress
from cascade.runs.execution import run_experiment
from cascade.scenario import Scenario
from cascade.traces.prefix_tree import NO_RUN, PrefixTree
from cascade.traces.trace import DEFAULT_CLASS, Trace

_PROMPT_TOKENS = 65_536
_HIT_RATES = (0.25, 0.5, 0.75)
_TIERS = ("HBM", "DRAM", "NVMe")
_IDLE_S = 1e5  # between requests, so that each finds the instance and its links idle
_PARTS = {"prefill_s": "GPU prefill", "restore_s": "Restore"}


class DeepTier(Recipe):
    name = "fig04_deep_tier"
    title = "Figure 4. First token of a 64k prompt, by where its prefix is"
    has_operating_point = False
    use_of_traces = "One synthetic request, with an SLO of "

    def tabulate(self, setup: Setup) -> Numbers:
        rows = []
        for model in setup.models:
            experiment = prepare(setup.scenario(model, setup.traces[0]))
            slo = {"default": {"ttft_s": max(targets.ttft_s for targets in experiment.targets.values())}}
            base = experiment.scenario.replace(instances=1, duration_s=None, warmup_s=0, slo=slo)
            cases = [(0.0, "none"), *((hit_rate, tier) for tier in _TIERS for hit_rate in _HIT_RATES)]
            for policy in setup.policies:
                for hit_rate, tier in cases:
                    scenario = _with_prefix_in(
                        base.replace(policy=policy), tier, hit_rate, experiment.deployment.kv.stored_bytes_per_token
                    )
                    result = run_experiment(prepare(scenario), ignore_progress)
                    figures = result.requests.tail(1).select(
                        *_PARTS,
                        "ttft_s",
                        "ttft_slo_s",
                        reused_tokens=pl.sum_horizontal("hbm_tokens", "dram_tokens", "nvme_tokens"),
                        is_extrapolated=pl.lit("extrapolation" in result.provenance),
                    )
                    labels = {"model": setup.model_label(model), "policy": policy, "tier": tier, "hit_rate": hit_rate}
                    rows.append(labels | figures.row(0, named=True))
        return Numbers(pl.DataFrame(rows, infer_schema_length=None))

    def draw(self, numbers: Numbers, setup: Setup) -> Chart:
        share = (pl.col("hit_rate") * 100).cast(pl.Int64)
        case = pl.when(share == 0).then(pl.lit("No reuse")).otherwise(pl.format("{}, {}%", "tier", share))
        parts = numbers.table.with_columns(case=case).unpivot(
            list(_PARTS), index=["model", "policy", "case", "ttft_slo_s"]
        )
        colours = alt.Scale(domain=list(_PARTS.values()), range=["#777777", "#CC79A7"])
        stacked = (
            alt.Chart()
            .mark_bar()
            .encode(
                marks.along("case", "Where the prefix is, and its share of the prompt", angle=-45),
                alt.Y("value:Q", title="Time to first token (s)"),
                alt.Color("variable:N", title="Time in", scale=colours),
                alt.Order("variable:N"),
            )
        )
        parts = parts.with_columns(pl.col("variable").replace(_PARTS))
        return marks.panels(
            stacked + marks.guide("ttft_slo_s", "Loosest TTFT SLO"), parts, "policy", 320, 220, down=["model"]
        )

    def conclude(self, table: pl.DataFrame, setup: Setup) -> str:
        deep = table.filter(tier="NVMe", hit_rate=_HIT_RATES[-1])
        return (
            f"The prompt takes {span(table.filter(tier='none')['ttft_s'], duration)} with no reuse, against a target "
            f"of {span(table['ttft_slo_s'], duration)}. With {_HIT_RATES[-1]:.0%} of it in DRAM it takes "
            f"{span(table.filter(tier='DRAM', hit_rate=_HIT_RATES[-1])['ttft_s'], duration)}. With that on NVMe it "
            f"takes {by_policy(deep, 'ttft_s', duration)}, and the tokens restored are "
            f"{by_policy(deep, 'reused_tokens', count)}."
        ) + (" So long a prompt is far beyond the profile's measurements." if table["is_extrapolated"].any() else "")

    def measure(self, table: pl.DataFrame, subject: str) -> Measures:
        naive = table.filter(IS_QWEN, policy="fcfs")
        saved = 1 - pl.col("prefill_s").filter(tier="DRAM").min() / pl.col("prefill_s").max()
        return {
            "reuse-saves-compute": overall(naive, saved),
            "nvme-breaks-the-slo": overall(naive, (pl.col("ttft_s") / pl.col("ttft_slo_s")).max(), tier="NVMe"),
        }


def _with_prefix_in(scenario: Scenario, tier: str, hit_rate: float, kv_bytes_per_token: float) -> Scenario:
    """One request computes the prefix, a second pushes it out of the tiers that are kept small, a third reuses it."""
    prefix_tokens = max(1, int(hit_rate * _PROMPT_TOKENS))
    trace = Trace(
        name="synthetic 64k prompt",
        format="synthetic",
        arrival_s=np.array([0, _IDLE_S, 2 * _IDLE_S]),
        input_tokens=np.array([prefix_tokens, _PROMPT_TOKENS, _PROMPT_TOKENS]),
        output_tokens=np.ones(3, np.int64),
        class_index=np.zeros(3, np.int64),
        class_names=(DEFAULT_CLASS,),
        prefixes=PrefixTree(
            np.array([NO_RUN]), np.array([prefix_tokens]), np.array([0, NO_RUN, 0]), np.full(3, NO_RUN)
        ),
        block_size=1,
    )
    room_tokens = -(-_PROMPT_TOKENS // scenario.block_size) * scenario.block_size
    room_gb = (room_tokens + 1) * kv_bytes_per_token / 1e9
    return scenario.replace(
        trace=trace,
        hbm_kv_tokens=room_tokens * (3 if tier == "HBM" else 1),
        dram_gb=room_gb * (1 if tier == "NVMe" else 3),
        nvme_gb=room_gb * 3,
    )
