"""The what-if's controls, the scenario that they describe, and the command that runs it."""

import json
import shlex
from collections.abc import Callable, Iterable, Sequence
from typing import Any, get_args

import ipywidgets

from cascade import catalog
from cascade.defaults import BRINGERS
from cascade.errors import CascadeError
from cascade.fields import LocalPrefill, Preset
from cascade.runs.simulation import Result
from cascade.runs.sweep import with_targets_of
from cascade.scenario import Scenario, scenario_fields
from cascade.traces.trace import DEFAULT_CLASS, Trace
from cascade.widgets.parts import LABEL, grid, on_change

# Left blank, each of these is worked out, and its box shows what it came to.
_OPTIONAL = {
    "duration_s": "Duration, s",
    "guardband": "Guardband γ",
    "hbm_kv_tokens": "HBM, tokens",
    "dram_gb": "DRAM, GB per node",
    "nvme_gb": "NVMe, GB per node",
    "nvme_gb_per_s": "NVMe, GB/s",
    "kv_transfer_gb_per_s": "Hand-off, GB/s",
    "prefill_chunk_size": "Prefill chunk",
    "accepted_tokens": "Tokens a step",
}
# Each of these shows only while the control that it is listed under is above 0.
_DEPENDENTS = {
    "prefill_instances": ("local_prefill", "kv_transfer_gb_per_s", "prefill_chunk_size"),
    "draft_tokens": ("accepted_tokens",),
}
_TARGETS = {"ttft_s": "TTFT", "tpot_s": "TPOT"}
_OWN_RULE = "the policy's"
_MOST_CLASSES = 8
_WIDTHS = (1, 2, 4, 8, 16, 32)


class Controls:
    def __init__(self, base: Scenario, policies: Sequence[str], react: Callable[[], None]) -> None:
        self._base, self._react = base, react
        self._fields = _field_controls(base)
        self._ticks: dict[str, Any] = {}
        self._targets: dict[tuple[str, str], Any] = {}
        self._trace_of_targets: object = None
        self.by_name = dict(self._fields)
        self._tick_box, self._target_grid = ipywidgets.HBox(layout={"flex_flow": "row wrap"}), grid([], 33)
        self._add_policies([*policies, *catalog.policy_names], policies)
        on_change({name: self._fields[name] for name in _DEPENDENTS}, self._show_dependents)
        on_change(self._fields, react)
        self._show_dependents()
        self.widget = ipywidgets.VBox([grid(self._fields.values(), 22), self._target_grid, self._tick_box])

    @property
    def policies(self) -> list[str]:
        return [name for name, tick in self._ticks.items() if tick.value]

    def scenario(self) -> Scenario:
        """With the base's SLO targets where it would derive its own, so that a control cannot move them."""
        values = {name: control.value for name, control in self._fields.items()}
        file = values.pop("file").strip().strip("\"'")
        if file:
            values["trace"] = file if catalog.is_path(file) else f"./{file}"
        values |= {name: _number(_OPTIONAL[name], values[name]) for name in _OPTIONAL}
        values["local_prefill"] = None if values["local_prefill"] == _OWN_RULE else values["local_prefill"]
        values |= {name: None for leader, names in _DEPENDENTS.items() if not values[leader] for name in names}
        if values["prefill_instances"] >= values["instances"]:
            raise CascadeError(f"All {values['instances']} instances would prefill. Leave at least one to decode.")
        values["instances"] -= values["prefill_instances"]
        # A box that is blank leaves its field unset, so that a preset can bring it.
        unset = [name for name in _OPTIONAL if values[name] is None and name not in self._base.model_fields_set]
        values = {name: value for name, value in values.items() if name not in unset}
        values["load"] = float(f"{values['load']:.10g}")  # a slider's steps add up with rounding errors
        if values["load"] == 1 and self._base.load is None:
            del values["load"]  # the base may have a qps or a concurrency, which stands until the slider moves
        if values["trace"] == self._trace_of_targets:
            slo = {name: targets.model_dump(exclude_none=True) for name, targets in self._base.slo.items()}
            slo = slo if values["trace"] == self._base.trace else _only_default(slo)
            for (name, target), box in self._targets.items():
                slo.setdefault(name, {})[target] = _number(box.description, box.value)
            values["slo"] = {
                name: targets for name, targets in slo.items() if any(value is not None for value in targets.values())
            }
        elif values["trace"] != self._base.trace:  # its classes are not known yet
            values["slo"] = _only_default(self._base.slo)
        (scenario,) = with_targets_of(self._base, [self._base.replace(**values)])
        return scenario

    def learn_from(self, result: Result) -> None:
        """Show what the blanks came to, a pair of boxes for each class, and any policy registered since."""
        scenario, provenance = result.scenario, result.provenance
        gb_per_token = provenance["stored_bytes_per_token"] / 1e9
        in_effect = {
            "guardband": f"{provenance['guardband']:.2f}",
            "hbm_kv_tokens": f"{provenance['hbm_kv_tokens']}",
            "prefill_chunk_size": f"{scenario.prefill_pool.chunk_size}",
            "accepted_tokens": f"{scenario.tokens_a_step:g}, assumed",
            "dram_gb": f"{provenance['dram_kv_tokens'] * gb_per_token:.0f}",
            "nvme_gb": f"{provenance['nvme_kv_tokens'] * gb_per_token:.0f}",
        }
        if link := provenance.get("kv_transfer_gb_per_s"):
            in_effect["kv_transfer_gb_per_s"] = f"{link['decode']:.0f}, assumed"
        for name, text in in_effect.items():
            self._fields[name].placeholder = text
        if scenario.trace != self._trace_of_targets:
            self._replace_targets(scenario, list(provenance["slo"])[:_MOST_CLASSES])
        for (name, target), box in self._targets.items():
            box.placeholder = f"{provenance['slo'].get(name, {}).get(target, 0):.3g}"
        self._add_policies(catalog.policy_names, ())

    def _show_dependents(self) -> None:
        for leader, names in _DEPENDENTS.items():
            for name in names:
                self._fields[name].layout.display = None if self._fields[leader].value else "none"

    def _replace_targets(self, scenario: Scenario, classes: list[str]) -> None:
        for name, target in self._targets:
            del self.by_name[f"{name} {target}"]
        self._trace_of_targets = scenario.trace
        self._targets = {
            (name, target): _box(f"{name} {label}, s", getattr(scenario.slo.get(name), target, None))
            for name in classes
            for target, label in _TARGETS.items()
        }
        named = {f"{name} {target}": box for (name, target), box in self._targets.items()}
        on_change(named, self._react)
        self.by_name |= named
        pairs = ([self._targets[name, target] for target in _TARGETS] for name in classes)
        self._target_grid.children = [grid(pair, 15) for pair in pairs]

    def _add_policies(self, names: Iterable[str], ticked: Sequence[str]) -> None:
        new = {
            name: ipywidgets.Checkbox(
                name in ticked, description=name, indent=False, layout={"width": "auto", "margin": "2px 0.7em"}
            )
            for name in dict.fromkeys(names)
            if name not in self._ticks
        }
        on_change(new, self._react)
        self._ticks |= new
        self.by_name |= {f"policy {name}": tick for name, tick in new.items()}
        self._tick_box.children = [
            ipywidgets.Label("Policies", layout={"width": "10em", "justify_content": "flex-end"}),
            *self._ticks.values(),
        ]


def _field_controls(base: Scenario) -> dict[str, Any]:
    def menu(label: str, known: Sequence[Any], value: Any) -> Any:
        options = [(_menu_label(item), item) for item in (known if value in known else [*known, value])]
        return ipywidgets.Dropdown(options=options, value=value, description=label, style=LABEL)

    load, sliding = base.load or 1.0, {"continuous_update": False, "style": LABEL}
    instances = base.instances + base.prefill_instances
    most_instances = max(32, 2 * instances)
    return {
        "trace": menu("Trace", [*catalog.trace_names(), catalog.AGENTIC], base.trace),
        "file": _box("or your file", None, "its path"),
        "model": menu("Model", [*catalog.model_names(), *catalog.model_ids()], base.model),
        "hardware": menu("Hardware", catalog.hardware_names(), base.hardware),
        "preset": menu("Defaults", get_args(Preset), base.preset),
        "tensor_parallel": menu("Tensor parallel", (1, 2, 4, 8), base.tensor_parallel),
        "attention_dp": menu("Attention DP", _WIDTHS, base.attention_dp),
        "expert_parallel": menu("Expert parallel", _WIDTHS, base.expert_parallel),
        "instances": ipywidgets.IntSlider(instances, min=1, max=most_instances, description="Instances", **sliding),
        "prefill_instances": ipywidgets.IntSlider(
            base.prefill_instances, max=most_instances - 1, description="of which prefill", **sliding
        ),
        "local_prefill": menu("Local prefill", (_OWN_RULE, *get_args(LocalPrefill)), base.local_prefill or _OWN_RULE),
        "draft_tokens": menu("Draft tokens", range(6), base.draft_tokens),
        "load": ipywidgets.FloatSlider(
            load, min=min(0.05, load), max=max(4, 2 * load), step=0.05, description="Load", **sliding
        ),
        "tier2_share": ipywidgets.SelectionSlider(
            options=sorted({0, 0.001, 0.01, 0.03, 0.1, 0.3, base.tier2_share}),
            value=base.tier2_share,
            description="Tier-2 share",
            **sliding,
        ),
        **{
            name: _box(
                label,
                getattr(base, name) if name in base.model_fields_set else None,
                "all" if name == "duration_s" else "the profile's",
            )
            for name, label in _OPTIONAL.items()
        },
    }


def _menu_label(item: object) -> str:
    return item.name if isinstance(item, Trace) else " + ".join(item) if isinstance(item, dict) else str(item)


def _box(label: str, value: float | None, placeholder: str = "") -> Any:
    text = "" if value is None else f"{value:.15g}"
    return ipywidgets.Text(text, description=label, placeholder=placeholder, continuous_update=False, style=LABEL)


def _number(label: str, text: str) -> float | None:
    try:
        return float(text) if text.strip() else None
    except ValueError:
        raise CascadeError(
            f"{label}: {text!r} is not a number. Write one like 1200 or 0.5, or leave it blank."
        ) from None


def _only_default(slo: Any) -> dict[str, Any]:
    return {name: targets for name, targets in slo.items() if name == DEFAULT_CLASS}


def as_command(scenario: Scenario, policies: Iterable[str]) -> str:
    """The trace is always named, since without it the command starts from the example's load."""
    fields, words = scenario_fields(scenario), ["cascade", "run"]
    bringers = {name: fields[name] for name in BRINGERS & scenario.model_fields_set}
    usual = scenario_fields(Scenario())
    defaults = scenario_fields(Scenario(**bringers)) | {"trace": None, **{name: usual[name] for name in bringers}}
    for name, value in fields.items():
        flag = f"--{name.replace('_', '-')}"
        if name != "policy" and value != defaults[name]:
            text = json.dumps(value) if isinstance(value, dict | list) else str(value)
            words += [flag if value else f"--no-{flag[2:]}"] if isinstance(value, bool) else [flag, text]
    return shlex.join([*words, *(word for policy in policies for word in ("--policy", policy))])
