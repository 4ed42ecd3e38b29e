"""The table of one pool against two, and a sentence on why the better one wins."""

from typing import Any

from cascade.charts.labels import (
    assumptions,
    cluster_name,
    duration,
    percent,
    prefill_instance_label,
    settings_label,
    targets_note,
    workload_label,
)
from cascade.charts.tables import Page, Row
from cascade.errors import printable
from cascade.result import CAUSES, SplitsRecord
from cascade.scenario import Scenario

_FIGURES = {
    "Missed": ("violation_rate", percent),
    "Lost": ("lost_rate", percent),
    "TTFT p90": ("ttft_p90_s", duration),
    "TPOT p90": ("tpot_p90_s", duration),
}
_NOTABLE_SHARE = 0.01  # of requests; a smaller difference is a tie
_REASONS = {
    "decode steps": "its decode steps are too slow",
    "decode pool": "its decode pool is full, so prefilled requests wait",
    "prefill pool": "requests queue for its prefill pool",
    "transfer links": "KV waits for the links between its pools",
    "restores": "requests wait for their restores",
    "tpot": "its steps, which prefills share with decodes, are too slow",
    "queue": "requests queue for room or for their turn in a step",
    "shed": "its policy has to turn more requests away",
    "timeout": "more of its clients give up waiting",
    "infeasible": "requests would be late even alone on an instance",
}

Run = dict[str, Any]


def page_of_splits(splits: SplitsRecord) -> Page:
    scenario, provenance, runs = splits.scenario, splits.provenance, splits.table.to_dicts()
    gpus = {run["gpus"] for run in runs}

    def cells(run: Run) -> list[str]:
        return [*("–" if run[key] is None else show(run[key]) for key, show in _FIGURES.values()), _limit(run) or "–"]

    sections = []
    for split in dict.fromkeys(run["split"] for run in runs):
        own = [run for run in runs if run["split"] == split]
        label = split + f", {own[0]['gpus']} GPUs" * (len(gpus) > 1)
        sections.append(
            [Row(label, [""] * (len(_FIGURES) + 1)), *(Row(f"  {run['policy']}", cells(run)) for run in own)]
        )
    heading = [
        workload_label(runs[0], scenario, provenance),
        f"{max(gpus)} GPUs, together and disaggregated",
        cluster_name(scenario, provenance) + settings_label(scenario, provenance),
        f"A prefill instance: {prefill_instance_label(scenario, provenance)}",
    ]
    notes = [_verdict(runs, scenario), targets_note(provenance), *assumptions(provenance, runs[0]["stand_in"])]
    return Page(heading, [*_FIGURES, "Limited by"], sections, notes)


def _limit(run: Run) -> str | None:
    """Its bottleneck; or else the commonest cause of its misses, if it has many."""
    if run["bottleneck"] or run["violation_rate"] < _NOTABLE_SHARE:
        return run["bottleneck"] or None
    causes = _causes(run)
    return max(causes, key=causes.__getitem__)


def _causes(run: Run) -> dict[str, float]:
    """As shares of its requests. The unsent turns of lost sessions go to the losses that caused them."""
    causes = {cause: run[f"violations_by_cause.{cause}"] for cause in CAUSES}
    unsent, causes["shed"], causes["rejected"] = causes.pop("unsent"), run["shed"], causes["rejected"] - run["shed"]
    losses = {cause: causes[cause] for cause in ("rejected", "shed", "timeout")}
    lost_when_sent = max(1, run["lost_rate"] * run["requests"] - unsent)
    losses["queue"] = max(0, lost_when_sent - sum(losses.values()))
    return {
        cause: (count + unsent * losses.get(cause, 0) / lost_when_sent) / run["requests"]
        for cause, count in causes.items()
    }


def _verdict(runs: list[Run], scenario: Scenario) -> str:
    """A run that keeps its misses down by turning many requests away is no answer, if there is another."""
    most_lost = min(run["lost_rate"] for run in runs) + _NOTABLE_SHARE

    def rank(run: Run) -> tuple[bool, float]:
        return bool(run["shed"]) and run["lost_rate"] > most_lost, run["violation_rate"]

    one, two = (
        min((run for run in runs if bool(run["prefill_instances"]) == is_split), key=rank) for is_split in (0, 1)
    )
    winner, loser = sorted((one, two), key=lambda run: run["violation_rate"])
    first, second = (
        f"{run['split']} under {run['policy']} ({percent(run['violation_rate'])})" for run in (winner, loser)
    )
    if loser["violation_rate"] - winner["violation_rate"] < _NOTABLE_SHARE:
        remedy = " Raise the load to tell them apart." * (loser["violation_rate"] < 10 * _NOTABLE_SHARE)
        verdict = f"The best of each kind miss about as often: {first}, and {second}.{remedy}"
    else:
        worse, better = _causes(loser), _causes(winner)
        cause = loser["bottleneck"] or max(worse, key=lambda cause: worse[cause] - better[cause])
        reason = _REASONS.get(cause, f"more of its misses have the cause {cause}")
        verdict = f"{first} misses least. The best of the other kind is {second}: {reason}."
    shedders = dict.fromkeys(run["policy"] for run in runs if rank(run)[0])
    passed_over = [name for name in shedders if name not in (one["policy"], two["policy"])]
    verdict += f" That leaves out {', '.join(passed_over)}, which turns requests away." * bool(passed_over)
    return verdict + _unequal_gpus(one, two, scenario)


def _unequal_gpus(one: Run, two: Run, scenario: Scenario) -> str:
    own, other = printable(scenario.hardware), printable(scenario.prefill_pool.hardware)
    if one["gpus"] == two["gpus"] and own == other:
        return ""
    return (
        f" These are not the same GPUs: one pool has {one['gpus']} {own}, and two have {two['prefill_gpus']} {other} "
        f"and {two['gpus'] - two['prefill_gpus']} {own}."
    )
