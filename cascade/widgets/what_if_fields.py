"""The what-if's controls for a scenario's fields: what each looks like, where it sits, and how it is read and set."""

import json
from collections.abc import Sequence
from typing import Any, get_args

import ipywidgets

from cascade import catalog
from cascade.charts.labels import rate
from cascade.fields import Arrivals, KvDtype, LocalPrefill, Preset, TimeUnit, Weights, columns_in
from cascade.profiles.deployment import Deployment
from cascade.runs.one_request import nvme_speed
from cascade.runs.simulation import Result
from cascade.scenario import Scenario
from cascade.traces.trace import Trace
from cascade.widgets.parts import LABEL, number

_WIDTHS = (1, 2, 4, 8, 16, 32)
_UNSET = "the policy's"  # in a menu, which takes None for no choice at all
# The label, and the choices. With _UNSET among them, the field may be left unset.
_MENUS: dict[str, tuple[str, Sequence[Any]]] = {
    "trace": ("Trace", [*catalog.trace_names(), catalog.AGENTIC]),
    "arrivals": ("Arrivals", get_args(Arrivals)),
    "trace_time_unit": ("Log's time unit", (_UNSET, *get_args(TimeUnit))),
    "model": ("Model", [*catalog.model_names(), *catalog.model_ids()]),
    "hardware": ("Hardware", catalog.hardware_names()),
    "preset": ("Defaults", get_args(Preset)),
    "tensor_parallel": ("Tensor parallel", (1, 2, 4, 8)),
    "attention_dp": ("Attention DP", _WIDTHS),
    "expert_parallel": ("Expert parallel", _WIDTHS),
    "weights": ("Weights", (_UNSET, *get_args(Weights))),
    "kv_dtype": ("KV precision", (_UNSET, *get_args(KvDtype))),
    "router": ("Router", (_UNSET, *catalog.ROUTERS)),
    "draft_tokens": ("Draft tokens", range(6)),
    "retries": ("Retries", range(6)),
    "local_prefill": ("Local prefill", (_UNSET, *get_args(LocalPrefill))),
    "prefill_hardware": ("Prefill hardware", (_UNSET, *catalog.hardware_names())),
    "prefill_tensor_parallel": ("Prefill TP", (_UNSET, 1, 2, 4, 8)),
}
_UNSET_LABELS = {
    "trace_time_unit": "inferred",
    **dict.fromkeys(("weights", "kv_dtype"), "default"),
    **dict.fromkeys(("prefill_hardware", "prefill_tensor_parallel"), "the decode pool's"),
}
# Left blank, each of these is unset, and its box shows what that came to.
_BOXES = {
    "qps": "Requests a second",
    "concurrency": "Concurrency",
    "start_s": "Start, s",
    "duration_s": "Duration, s",
    "warmup_s": "Warm-up, s",
    "run_s": "Run sessions for, s",
    "max_gap_s": "Longest pause, s",
    "timeout_s": "Timeout, s",
    "chunk_size": "Chunk size",
    "max_batch_size": "Batch size",
    "max_model_len": "Context limit",
    "accepted_tokens": "Tokens a step",
    "guardband": "Guardband γ",
    "hbm_kv_tokens": "HBM, tokens",
    "dram_gb": "DRAM, GB per node",
    "nvme_gb": "NVMe, GB per node",
    "nvme_gb_per_s": "NVMe, GB/s",
    "kv_transfer_gb_per_s": "Hand-off, GB/s",
    "prefill_chunk_size": "Prefill chunk",
}
_TEXTS = {"trace_model": "Log's model", "trace_columns": "Log's columns"}
SLIDERS = ("instances", "prefill_instances", "load")

FOLDS = {
    "Traffic": (
        *("start_s", "duration_s", "warmup_s", "qps", "concurrency", "run_s", "max_gap_s"),
        *("timeout_s", "retries", "trace_model", "trace_columns", "trace_time_unit"),
    ),
    "Engine": (
        *("tensor_parallel", "attention_dp", "expert_parallel", "weights", "kv_dtype", "max_model_len"),
        *("chunk_size", "max_batch_size", "router", "draft_tokens", "accepted_tokens", "guardband", "tier2_share"),
    ),
    "KV and pools": (
        *("hbm_kv_tokens", "dram_gb", "nvme_gb", "nvme_gb_per_s", "prefill_instances", "prefill_hardware"),
        *("prefill_tensor_parallel", "prefill_chunk_size", "kv_transfer_gb_per_s", "local_prefill"),
    ),
}
# These count, and show, only while the control that they are listed under is on.
DEPENDENTS = {
    "prefill_instances": (
        *("local_prefill", "kv_transfer_gb_per_s", "prefill_chunk_size"),
        *("prefill_hardware", "prefill_tensor_parallel"),
    ),
    "draft_tokens": ("accepted_tokens",),
    "arrivals": ("run_s", "max_gap_s"),
    "timeout_s": ("retries",),
}


def new_controls() -> dict[str, Any]:
    sliding = {"continuous_update": False, "style": LABEL}
    return {
        **{
            name: ipywidgets.Dropdown(options=_options(name, choices), description=label, style=LABEL)
            for name, (label, choices) in _MENUS.items()
        },
        **{name: text_box(label) for name, label in (_BOXES | _TEXTS).items()},
        "instances": ipywidgets.IntSlider(1, min=1, max=32, description="Instances", **sliding),
        "prefill_instances": ipywidgets.IntSlider(max=31, description="of which prefill", **sliding),
        "load": ipywidgets.FloatSlider(1, min=0.05, max=4, step=0.05, description="Load", **sliding),
        "tier2_share": ipywidgets.SelectionSlider(
            options=(0, 0.001, 0.01, 0.03, 0.1, 0.3), description="Tier-2 share", **sliding
        ),
    }


def text_box(label: str, placeholder: str = "") -> Any:
    return ipywidgets.Text(description=label, placeholder=placeholder, continuous_update=False, style=LABEL)


def as_text(value: float | None) -> str:
    return "" if value is None else f"{value:.15g}"


def is_on(control: Any) -> bool:
    return control.value not in (0, "open") and bool(str(control.value).strip())


def read(name: str, control: Any) -> Any:
    """None for a field that is left unset."""
    if name in _BOXES:
        value = number(_BOXES[name], control.value)
        return int(value) if value is not None and value.is_integer() else value
    if name == "load":
        return float(f"{control.value:.10g}")  # a slider's steps add up with rounding errors
    if name in _TEXTS:
        text = control.value.strip()
        return (dict(columns_in(text)) if name == "trace_columns" else text) if text else None
    return None if control.value == _UNSET else control.value


def set_from(scenario: Scenario, name: str, control: Any) -> None:
    """A menu or a slider grows to hold the scenario's value."""
    value = getattr(scenario, name)
    is_chosen = name in scenario.model_fields_set and (value or value != Scenario.model_fields[name].default)
    if name == "trace_columns":
        control.value = json.dumps(dict(value)) if value else ""
    elif name in _BOXES or name in _TEXTS:
        control.value = "" if not is_chosen or value is None else value if name in _TEXTS else as_text(value)
    elif name in _MENUS:
        choices = [choice for _, choice in control.options]
        value = value if is_chosen or _UNSET not in choices else _UNSET
        if value not in choices:
            control.options = _options(name, [*choices, value])
        control.index = [choice for _, choice in control.options].index(value)
    elif name == "tier2_share":
        control.options = sorted({*control.options, value})
        control.value = value
    else:
        value = value + scenario.prefill_instances if name == "instances" else value or 1 if name == "load" else value
        control.max, control.min = max(control.max, 2 * value), min(control.min, value)
        control.value = value


def in_effect(result: Result, deployment: Deployment) -> dict[str, str]:
    """What each blank box came to."""
    scenario, provenance, summary = result.scenario, result.provenance, result.summary
    gb_per_token, assumed = provenance["stored_bytes_per_token"] / 1e9, provenance["assumed_figures"]
    handoff = provenance.get("kv_transfer_gb_per_s", {}).get("decode")

    def of_profile(name: str, value: float) -> str:
        return rate(value) + ", assumed" * (name in assumed and value > 0)

    return {
        "qps": rate(summary["requests"] / summary["arrival_window_s"]),
        "duration_s": f"all, {max(0, provenance['trace_duration_s'] - scenario.start_s):,.0f}",
        "trace_columns": "inferred, or input=NAME, …",
        "run_s": "until they end",
        "trace_model": "the only one",
        **dict.fromkeys(("start_s", "warmup_s"), "0"),
        **dict.fromkeys(("concurrency", "max_gap_s", "timeout_s"), "none"),
        **{name: f"{getattr(scenario, name):,}" for name in ("chunk_size", "max_batch_size", "max_model_len")},
        "guardband": f"{provenance['guardband']:.2f}",
        "hbm_kv_tokens": f"{provenance['hbm_kv_tokens']:,}",
        "prefill_chunk_size": f"{scenario.prefill_pool.chunk_size:,}",
        "accepted_tokens": f"{scenario.tokens_a_step:g}, assumed",
        "dram_gb": of_profile("dram_gb", provenance["dram_kv_tokens"] * gb_per_token),
        "nvme_gb": of_profile("nvme_gb", provenance["nvme_kv_tokens"] * gb_per_token),
        "nvme_gb_per_s": of_profile("nvme_gb_per_s", nvme_speed(deployment.prefill_pool)),
        "kv_transfer_gb_per_s": f"{handoff:.0f}, assumed" if handoff else "",
    }


def _options(name: str, choices: Sequence[Any]) -> list[tuple[str, Any]]:
    def label(item: Any) -> str:
        if item == _UNSET:
            return _UNSET_LABELS.get(name, _UNSET)
        return (
            item.name if isinstance(item, Trace) else " + ".join(item) if isinstance(item, dict | tuple) else str(item)
        )

    return [(label(choice), choice) for choice in choices]
