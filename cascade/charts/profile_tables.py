"""A profile, with where each of its numbers is from."""

from rich.console import Group
from rich.table import Table
from rich.text import Text

from cascade.charts.labels import duration, parallelism
from cascade.errors import printable
from cascade.estimator import new_policy_state, prefill_s, step_s
from cascade.profiles.deployment import Profile, deploy
from cascade.profiles.hardware import HardwareProfile, Sourced
from cascade.profiles.layers import LayerProfile
from cascade.profiles.overheads import SEQUENCE_OVERHEAD_S, fitted_overheads
from cascade.profiles.server import ServerProfile
from cascade.scenario import Scenario

_FIELDS = ("name", "value", "kind", "source")
_EXAMPLE_TOKENS = 4096

Entry = dict[str, str | float]


def entries(profile: Profile) -> list[Entry]:
    """One for each figure or table: its `name`, `value`, `kind` and `source`."""
    if isinstance(profile, ServerProfile):
        rows = _of_server(profile)
    else:
        parts = [(name, figure.value, figure) for name, figure in profile.figures]
        parts += _kernel_tables(profile) if isinstance(profile, HardwareProfile) else _layer_tables(profile)
        rows = [(name, value, part.kind, part.source) for name, value, part in parts]
        is_by_layer = isinstance(profile, LayerProfile)
        fitted = {"sequence_overhead_s": fitted_overheads().sequence_s if is_by_layer else SEQUENCE_OVERHEAD_S}
        fitted |= {f"overheads.{name}": value for name, value in fitted_overheads()._asdict().items()}
        rows += [(name, value, "fitted", "Cascade's, the same for all hardware") for name, value in fitted.items()]
    return [dict(zip(_FIELDS, row, strict=True)) for row in rows]


def for_terminal(profile: Profile) -> Group:
    table = Table(box=None, pad_edge=False)
    for field in _FIELDS:
        table.add_column(field.capitalize(), overflow="fold", no_wrap=field in ("name", "kind"))
    for entry in entries(profile):
        cells = (cell if isinstance(cell, str) else f"{cell:,.6g}" for cell in entry.values())
        table.add_row(*(Text(printable(cell), "yellow" if entry["kind"] == "assumed" else "") for cell in cells))
    title, *notes = map(printable, _description(profile))
    return Group(Text(title, "bold"), table, *(Text(note, "dim") for note in notes))


def example_times(scenario: Scenario) -> str:
    """Raises if the model cannot run on the profile."""
    deployment = deploy(scenario)
    hbm_tokens = deployment.hbm_tokens
    sizes = {name: getattr(scenario, name) for name in ("chunk_size", "max_batch_size", "block_size")}
    state = new_policy_state(deployment.step_times, hbm_tokens=hbm_tokens, **sizes)
    return printable(
        f"{deployment.served_model or scenario.model} at {parallelism(scenario)}, {deployment.weights} weights: "
        f"a lone prompt of {_EXAMPLE_TOKENS:,} tokens takes {duration(prefill_s(state, _EXAMPLE_TOKENS, 0, 0, 0))}, "
        f"and then {duration(step_s(state, 1, _EXAMPLE_TOKENS, 0, 0.0))} a token. "
        f"HBM holds {hbm_tokens * scenario.attention_dp:,} tokens of KV."
    )


def _description(profile: Profile) -> list[str]:
    if isinstance(profile, HardwareProfile):
        lines = [
            f"{profile.name}: kernel times for any {'model' if profile.experts else 'dense model'}",
            profile.credit,
        ]
    elif isinstance(profile, LayerProfile):
        lines = [
            f"{profile.name}: times by layer, for {', '.join(f'{name} {value}' for name, value in profile.deployment)}"
        ]
    else:
        lines = [f"{profile.model}: a calibrated server"]
    if reach := profile.coverage:
        lines.append(
            f"Measured up to {reach.batch_tokens:,} tokens in a step, {reach.sequences:,} decodes in a batch, "
            f"and prompts of {reach.context_tokens:,} tokens."
        )
    return lines


def _kernel_tables(profile: HardwareProfile) -> list[tuple[str, str, Sourced]]:
    attention = {name: getattr(profile, name) for name in ("attention", "latent", "sparse", "recurrent")}
    collectives = {name: getattr(profile, name) for name in ("all_reduce", "gather_scatter", "all_to_all")}
    return [
        ("gemm", ", ".join(profile.gemm.latency_us), profile.gemm),
        *(
            (name, f"{len(table.prefill) + len(table.decode)} lines", table)
            for name, table in attention.items()
            if table
        ),
        *([("experts", f"{len(profile.experts.curves)} curves", profile.experts)] if profile.experts else []),
        *(
            (f"{name}, {gpus} GPUs", f"{len(curve.elements)} sizes", curve)
            for name, curves in collectives.items()
            for gpus, curve in curves.items()
        ),
    ]


def _layer_tables(profile: LayerProfile) -> list[tuple[str, str | float, Sourced]]:
    lines = {"head": profile.head, "decode_only": profile.decode_only, "mixed": profile.mixed}
    terms = [(f"{name}.{term}", value, line) for name, line in lines.items() for term, value in line if "_us" in term]
    return [("dense", f"{len(profile.dense.tokens)} sizes", profile.dense), *(term for term in terms if term[1])]


def _of_server(profile: ServerProfile) -> list[tuple[str, str | float, str, str]]:
    steps, tiers = profile.steps, profile.tiers
    values: dict[str, str | float] = {"by_tokens_s": f"{len(steps.tokens)} sizes", **dict(profile.engine)}
    values |= steps.model_dump(exclude={"tokens", "by_tokens_s"}) | {"request_overhead_s": profile.request_overhead_s}
    if tiers:
        values |= {"kv_bytes_per_token": tiers.kv_bytes_per_token, "dram_gb": tiers.dram_gb}
        for tier, speed in (("dram", tiers.dram), ("nvme", tiers.nvme)):
            values |= {f"{tier}_{name}": value for name, value in speed or ()}
    return [(name, value, "measured", profile.source) for name, value in values.items()]
