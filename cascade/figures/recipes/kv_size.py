"""The study of what bounding a restore by the budget is worth, as a model's KV cache shrinks."""

import altair as alt
import polars as pl

from cascade.backends.experiment import policy_state
from cascade.charts import marks
from cascade.charts.marks import Chart
from cascade.estimator import prefill_s
from cascade.figures.recipe import Numbers, Recipe, span
from cascade.figures.runs import SERIES, Labels, over_seeds, runs, summaries
from cascade.figures.setup import Setup
from cascade.profiles.deployment import deploy
from cascade.scenario import Scenario
from cascade.scheduler.policies import get_policy, register_policy
from cascade.scheduler.policies.fcfs import every_hit, only_from_hbm

_NVME_GB_PER_S = (0.75, 3, 12, 48)
_TIERS = {"DRAM and NVMe": {}, "NVMe alone": {"dram_gb": 0}}
_PREFIX_TOKENS = 8192


class KvSize(Recipe):
    name = "study_kv_size"
    title = "Study. What are budget-bounded restores worth, from MHA to hybrid models?"

    def adapt(self, setup: Setup) -> Setup:
        """A restore bears on TTFT alone, and with experts the derived TPOT target would decide everything."""
        return setup.model_copy(update={"overrides": {"slo": {"default": {"tpot_s": 1}}, **setup.overrides}})

    def tabulate(self, setup: Setup) -> Numbers:
        def tiered(cluster: Scenario) -> list[tuple[Labels, Scenario]]:
            facts = {"attention": _attention(cluster), **_restoring(cluster)}
            return [
                ({**facts, "tiers": tiers, "nvme_speed": f"{speed:g}"}, cluster.replace(nvme_gb_per_s=speed, **fields))
                for tiers, fields in _TIERS.items()
                for speed in _NVME_GB_PER_S
            ]

        bounded, every, none = _policies(setup)
        for name, hook in ((every, every_hit), (none, only_from_hbm)):
            register_policy(name, get_policy(bounded).replace(restore=hook))
        table = summaries(runs(setup.model_copy(update={"policies": (bounded, every, none)}), tiered))
        keys = [*SERIES, "attention", "restored_kb_a_token", "break_even_speed", "tiers", "nvme_speed"]
        return Numbers(over_seeds(table, keys, "violation_rate", "prefix_hit_rate"))

    def draw(self, numbers: Numbers, setup: Setup) -> Chart:
        table = numbers.table.with_columns(model=pl.format("{}: {}", "attention", "model"))
        x, y = marks.along("nvme_speed", "NVMe, GB/s a node"), marks.percent("SLO violations")
        lines = marks.lines(x, "violation_rate", y, _policies(setup))
        return alt.vconcat(marks.panels(lines, table, "model", 215, 170, down=("trace", "tiers")))

    def conclude(self, table: pl.DataFrame, setup: Setup) -> str:
        bounded, every, none = _policies(setup)
        wide = table.pivot("policy", index=["model", "trace", "tiers", "nvme_speed"], values="violation_rate")
        sentences = []
        for model, attention, size, speed in (
            table.select("model", "attention", "restored_kb_a_token", "break_even_speed")
            .unique("model", maintain_order=True)
            .rows()
        ):
            rows = wide.filter(model=model)
            by_tiers = (
                f"{_points(rows.filter(tiers=tiers).select(pl.col(bounded) - pl.col(every)).to_series())} with {tiers}"
                for tiers in _TIERS
            )
            sentences.append(
                f"{model} ({attention}) restores {size:g} kB a token, which beats recomputing above {speed:g} GB/s. "
                f"Against restoring everything, the bound changes violations by {', and by '.join(by_tiers)}; against "
                f"restoring nothing, by {_points(rows[bounded] - rows[none])}."
            )
        return f"All run under {bounded}. {' '.join(sentences)}"


def _policies(setup: Setup) -> tuple[str, str, str]:
    return setup.subject, f"{setup.subject}+restore-all", f"{setup.subject}+restore-none"


def _attention(cluster: Scenario) -> str:
    model = deploy(cluster).model
    labels = {group.attention.label.partition(",")[0].partition(" ")[0] for group in model.groups} if model else {"?"}
    return "hybrid" if "linear" in labels else "windowed" if model and model.window_tokens else " and ".join(labels)


def _restoring(cluster: Scenario) -> Labels:
    """For one prefix, with its state: its size, and the speed at which it arrives as soon as it could be computed."""
    deployment = deploy(cluster)
    size_bytes = (_PREFIX_TOKENS * deployment.kv.bytes_per_token + deployment.kv.state_bytes) / deployment.kv.copies
    computing_s = prefill_s(policy_state(cluster, deployment), _PREFIX_TOKENS, 0, 0, 0)
    return {
        "restored_kb_a_token": round(size_bytes / _PREFIX_TOKENS / 1e3),
        "break_even_speed": float(f"{size_bytes / computing_s / 1e9:.2g}"),
    }


def _points(differences: pl.Series) -> str:
    return f"{span(differences, lambda share: f'{round(100 * share, 1) + 0:+.1f}'.replace('-', '−'))} points"
