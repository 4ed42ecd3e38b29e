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
    trace_name,
)
from cascade.charts.tables import Page, Row
from cascade.result import CAUSES, SplitsRecord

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
        f"{trace_name(runs[0]['trace'], runs[0]['stand_in'], scenario)}: {max(gpus)} GPUs, together and disaggregated",
        cluster_name(scenario, provenance) + settings_label(scenario, provenance),
        f"A prefill instance: {prefill_instance_label(scenario, provenance)}",
    ]
    notes = [_verdict(runs), targets_note(provenance), *assumptions(provenance, runs[0]["stand_in"])]
    return Page(heading, [*_FIGURES, "Limited by"], sections, notes)


def _limit(run: Run) -> str | None:
    """Its bottleneck; or else the commonest cause of its misses, if it has many."""
    if run["bottleneck"] or run["violation_rate"] < _NOTABLE_SHARE:
        return run["bottleneck"] or None
    return max((cause for cause in CAUSES if cause != "unsent"), key=lambda cause: run[f"violations_by_cause.{cause}"])


def _verdict(runs: list[Run]) -> str:
    one, two = (
        min((run for run in runs if bool(run["prefill_instances"]) == is_split), key=lambda run: run["violation_rate"])
        for is_split in (False, True)
    )
    winner, loser = sorted((one, two), key=lambda run: run["violation_rate"])
    first, second = (
        f"{run['split']} under {run['policy']} ({percent(run['violation_rate'])})" for run in (winner, loser)
    )
    if loser["violation_rate"] - winner["violation_rate"] < _NOTABLE_SHARE:
        remedy = " Raise the load to tell them apart." * (loser["violation_rate"] < 10 * _NOTABLE_SHARE)
        return f"The best of each kind miss about as often: {first}, and {second}.{remedy}"
    reason = _REASONS.get(str(_limit(loser)), f"the commonest cause is {_limit(loser)}")
    return f"{first} misses least. The best of the other kind is {second}: {reason}."
