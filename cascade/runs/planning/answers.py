"""`plan`: its arguments, its search from start to end, and what it returns."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import polars as pl

from cascade import storage
from cascade.charts import tables
from cascade.charts.plan_table import commands_as_html, commands_as_text, page_of_plan, row_names
from cascade.errors import CascadeError, CascadeWarning
from cascade.progress import progress_bar
from cascade.result import CAVEATS, LATENCIES, PlanRecord
from cascade.runs.execution import warn_of_caveats
from cascade.runs.jobs import outlast_interrupt
from cascade.runs.planning.finder import Answer, Finder
from cascade.runs.planning.layouts import LAYOUT_FIELDS, describe
from cascade.runs.planning.rows import Surroundings, curve_of, row_of, surroundings_of
from cascade.runs.planning.sizer import Sizer
from cascade.runs.planning.space import STOCK, Space
from cascade.runs.trials import carried_out, side_by_side
from cascade.scenario import Scenario

_MOST_HEADROOM = 5
_INTERRUPTED = "The search was interrupted. These pass, but cheaper ones may exist. Run it again to go on."
_NOT_YOURS = "targets are not yours"
_DERIVED = "The {} {}: they were derived on {}, and they bear on the cost. Give your own, as in --slo default=2,0.05."
_COLUMNS = ("gpus", "cost_per_month", "cost_per_million_tokens", "capacity_load", "limited_by", "problem")
_COMMANDS = ("command", "prefill_command", "lmcache_command")
_FIELDS = (
    *("policy", "hardware", "instances", "tensor_parallel", "attention_dp", "expert_parallel", "prefill_instances"),
    *("chunk_size", "max_batch_size", "router", "dram_gb", "nvme_gb"),
    *(f"prefill_{name}" for name in ("hardware", *LAYOUT_FIELDS, "chunk_size")),
)


class Plan(PlanRecord):
    """What `plan` found, cheapest first. It prints as a table, and `cascade.charts.cost_against_latency` draws it.

    Attributes:
        scenarios: Each deployment as a `Scenario`, to simulate or change.
        rows: Each as plain data, with its cost, commands and summary, as `cascade plan --json` prints them.
    """

    def __repr__(self) -> str:
        return f"{tables.as_text(page_of_plan(self))}\n\n{commands_as_text(self)}"

    def _repr_html_(self) -> str:
        return tables.as_html(page_of_plan(self)) + commands_as_html(self)

    @property
    def table(self) -> pl.DataFrame:
        """A Polars table with one row for each deployment."""
        return pl.DataFrame(
            [
                {name: row["scenario"][name] for name in _FIELDS}
                | {name: row[name] for name in _COLUMNS}
                | {
                    name: row["summary"][name]
                    for name in (*LATENCIES, "violation_rate", "lost_rate", "trace", "stand_in")
                }
                | {name: row[name] for name in _COMMANDS}
                for row in self.rows
            ],
            infer_schema_length=None,
        )

    def save(self, path: storage.PathLike) -> None:
        """Write the plan as one HTML page, which needs no network."""
        from cascade.charts.plan_page import page  # it loads Altair

        storage.write_atomically(path, page(self).encode())


def plan(
    scenario: Scenario,
    hardware: str | Iterable[str] | None = None,
    *,
    gpu_hour_price: float | Mapping[str, float] | None = None,
    policies: str | Iterable[str] | None = None,
    headroom: float = 0.15,
    one_down: bool = False,
    scheduler: Any = None,
    progress: bool = True,
) -> Plan:
    """Find the cheapest deployments that meet the service rule, with stock vLLM and with Cascade's hook.

    It searches parallelism, instances, chunk and batch size, router, DRAM and NVMe, one pool or two, and policy, under
    the `vllm` preset. Runs are cached on disk. After an interrupt, it returns the best that it has confirmed.

    Args:
        scenario: The workload, the model and the SLO. Any other field that you have set is held.
        hardware: The GPUs to choose from. By default, those that have a price, or else the scenario's.
        gpu_hour_price: The price of a GPU for an hour, by its name; or one price for all.
        policies: The policies to choose from. By default, the scenario's if it is set; or `fcfs` and Cascade's two.
        headroom: How much more traffic a deployment must also carry, as a fraction.
        one_down: Whether it must carry that with one instance of each pool down.
        scheduler: A Dask scheduler's address, or a `distributed.Client`. By default the runs use local threads.
        progress: Whether to show progress on standard error.
    """
    options = {"gpu_hour_price": gpu_hour_price, "policies": policies, "headroom": headroom, "one_down": one_down}
    with progress_bar("planning", None, "runs", shown=progress) as report:
        found = find_plan(scenario, hardware, lambda runs, _: report(runs), scheduler, **options)  # type: ignore[arg-type]
    warn_of_caveats([found.provenance])
    for note in found.notes:
        if note == _INTERRUPTED or _NOT_YOURS in note:
            warnings.warn(note, CascadeWarning, stacklevel=2)
    return found


def find_plan(
    scenario: Scenario,
    hardware: str | Iterable[str] | None,
    report: Callable[[int, float], None],
    scheduler: Any = None,
    *,
    gpu_hour_price: float | Mapping[str, float] | None,
    policies: str | Iterable[str] | None = None,
    headroom: float,
    one_down: bool,
) -> Plan:
    """`report` takes the runs so far and roughly the share that is done, and stops the search by raising."""
    if not isinstance(scenario, Scenario):
        raise CascadeError(f"A plan starts from a Scenario, not from {type(scenario).__name__}.")
    if not 0 <= headroom <= _MOST_HEADROOM:
        raise CascadeError(
            f"headroom is a fraction from 0 to {_MOST_HEADROOM}, such as 0.15 for 15%, not {headroom:g}."
        )
    for pool in ("instances", "prefill_instances") if one_down else ():
        if pool in scenario.model_fields_set and getattr(scenario, pool) == 1:
            raise CascadeError(f"With {pool} held at 1, nothing is left when one is down. Raise it, or leave it unset.")
    gpus, prices = _gpus_and_prices(scenario, hardware, gpu_hour_price)
    chosen = _listed(policies) or [scenario.policy] * ("policy" in scenario.model_fields_set)
    space = Space(scenario, gpus, [scenario.replace(policy=name).policy for name in chosen], prices, headroom, one_down)
    sizer = Sizer(space)
    finder, runs, surroundings, is_whole = Finder(sizer, gpus), 0, dict[Scenario, Surroundings](), False

    def count_run() -> None:
        nonlocal runs
        report(runs := runs + 1, finder.done_share)

    options = {"scheduler": scheduler, "progress": False, "on_run": count_run}
    try:
        carried_out(finder.search(), **options)
        is_whole = True
        asked = {answer.candidate: surroundings_of(sizer, answer) for answer in finder.answers.values()}
        surroundings = carried_out(side_by_side(asked), **options)
    except KeyboardInterrupt:
        if not finder.answers:
            raise
        outlast_interrupt()
    if not finder.answers:
        reasons = dict.fromkeys(failure.sentence for failure in space.layouts.failures.values())
        raise CascadeError(f"No deployment meets the service rule with {headroom:.0%} headroom. {' '.join(reasons)}")

    def rank(answer: Answer) -> tuple[float, bool, int]:
        """Among equals, the simplest."""
        return space.cost(answer.candidate), answer.candidate.policy != STOCK, answer.candidate.prefill_instances

    answers = sorted(finder.answers.values(), key=rank)
    scenarios, curves, rows = [answer.as_asked.scenario for answer in answers], list[dict[str, Any]](), []
    for name, answer in zip(row_names(scenarios), answers, strict=True):
        beyond = surroundings.get(answer.candidate, Surroundings(1, None, []))
        rows.append(row_of(space, answer, beyond) | {"is_search_complete": is_whole})
        curves += [point | {"deployment": name} for point in curve_of(space, answer, beyond)]
    caveats = {
        key: one.as_asked.provenance[key] for one in answers for key in CAVEATS if key in one.as_asked.provenance
    }
    provenance, notes = (
        caveats | answers[0].as_asked.provenance | {"slo_origins": space.layouts.target_origins},
        _notes(scenario, sizer, finder, gpus, is_whole=is_whole),
    )
    return Plan(scenarios, rows, pl.DataFrame(curves, infer_schema_length=None), provenance, headroom, one_down, notes)


def _listed(names: str | Iterable[str] | None) -> list[str]:
    return list(dict.fromkeys([names] if isinstance(names, str) else names or ()))


def _gpus_and_prices(
    scenario: Scenario, hardware: str | Iterable[str] | None, price: float | Mapping[str, float] | None
) -> tuple[list[str], dict[str, float]]:
    priced = list(price) if isinstance(price, Mapping) and "hardware" not in scenario.model_fields_set else []
    gpus = [scenario.replace(hardware=name).hardware for name in _listed(hardware) or priced or [scenario.hardware]]
    needed = list(dict.fromkeys([*gpus, *filter(None, [scenario.prefill_hardware])]))
    prices = dict(price) if isinstance(price, Mapping) else {} if price is None else dict.fromkeys(needed, price)
    if (prices or len(needed) > 1) and (unpriced := [gpu for gpu in needed if gpu not in prices]):
        raise CascadeError(
            f"{unpriced[0]} has no price to compare it by. Give one, as in --gpu-hour-price {unpriced[0]}=3.5."
        )
    for gpu, each in prices.items():
        if not (isinstance(each, int | float) and 0 < each < math.inf):
            raise CascadeError(f"The price of {gpu} for an hour must be a number above zero, not {each!r}.")
    return gpus, prices


def _notes(scenario: Scenario, sizer: Sizer, finder: Finder, gpus: list[str], *, is_whole: bool) -> list[str]:
    space, layouts, answered = sizer.space, sizer.space.layouts, {division.gpu for division in finder.answers}
    notes = [
        f"Of {space.configurations():,} configurations, each at any size, {len(sizer.tested):,} deployments were "
        f"simulated{', mostly in the busiest spell' * bool(sizer.short)}. Each answer passed on the whole trace."
    ]
    notes += [
        f"No answer on {gpu}. {layouts.failures[gpu].sentence}"
        for gpu in gpus
        if gpu in layouts.failures.keys() - answered and is_whole
    ]
    if space.may_split and is_whole and not any(division.is_split for division in finder.answers):
        notes.append("No disaggregated deployment came near these in cost.")
    notes += [f"{refusal}, so that was left out." for refusal in space.refusals]
    searched = {*_FIELDS, "weights", "kv_dtype", *["preset"] * (scenario.preset != "vllm")}
    if held := [f"{name} {getattr(scenario, name)}" for name in Scenario.model_fields if name in searched & space.held]:
        notes.append(f"Held, as you set them: {', '.join(held)}.")
    derived = " and ".join(key.removesuffix("_s").upper() for key in layouts.derived_targets)
    return (
        [_INTERRUPTED] * (not is_whole)
        + [_DERIVED.format(derived, _NOT_YOURS, describe(layouts.reference))] * bool(derived)
        + notes
    )
