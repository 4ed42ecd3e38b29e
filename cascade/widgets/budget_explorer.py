"""One request, and how Cascade would spend its budget."""

from typing import Any

import altair as alt
import ipywidgets

from cascade.charts.labels import count, duration
from cascade.runs.one_request import Decision, OneRequest, Situation, nvme_speed
from cascade.scenario import Scenario
from cascade.widgets.parts import LABEL, Canvas, Datasets, Panel, grid, on_change, paragraph, with_box

_WIDTH = 680
_PARTS = {"waiting": "#BBBBBB", "restore": "#E69F00", "recompute": "#0072B2", "budget left": "#009E73"}
_MARKS = {"Cascade's choice": "#0072B2", "restore all": "#E69F00", "recompute all": "#CC79A7"}
_TOKEN_STEP = 256
_SPEEDS = (0.1, 0.2, 0.5, 1, 1.5, 2, 3, 4, 5, 6, 7, 8, 10, 12, 15, 20, 25, 30, 40, 50, 100, 200)


class BudgetExplorer(Panel):
    """Shows how Cascade spends one request's latency budget, with sliders for the request and its instance.

    `controls` has each slider by name, and `decision` has what Cascade chooses at their present values.

    Args:
        scenario: Gives the model and the hardware of the instance. The default is `Scenario()`.
    """

    decision: Decision

    def __init__(self, scenario: Scenario | None = None) -> None:
        scenario = scenario or Scenario()
        self._model = OneRequest(scenario)
        self.controls = _sliders(scenario, self._model)
        self._verdict, self.canvas = ipywidgets.HTML(), Canvas(_template)
        on_change(self.controls, self._redraw)
        self._redraw()
        deployment = self._model.deployment
        model = deployment.served_model or f"{scenario.model} on {scenario.hardware}"
        note = f"One instance of {model}, with idle links. The time to recompute is the estimate of Eq. 3."
        note += " The starting NVMe speed is assumed." * ("nvme_gb_per_s" in deployment.assumed)
        footer = ipywidgets.HTML(paragraph(note, "font-size:smaller"))
        rows = (each if name == "nvme_gb_per_s" else with_box(each) for name, each in self.controls.items())
        super().__init__([grid(rows), self._verdict, self.canvas.widget, footer])

    def _redraw(self) -> None:
        situation = Situation(**{name: control.value for name, control in self.controls.items()})
        self.decision = self._model.decide(situation)
        self._verdict.value = paragraph(_verdict(self.decision), "font-weight:600") + _excess(situation)
        self.canvas.draw(_datasets(situation, self.decision))


def _sliders(scenario: Scenario, model: OneRequest) -> dict[str, Any]:
    def slider(kind: Any, label: str, value: float, low: float, high: float, step: float) -> Any:
        return kind(value, min=low, max=high, step=step, description=label, style=LABEL)

    def tokens(label: str, share: float, low: int = 0) -> Any:
        return slider(ipywidgets.IntSlider, label, int(longest * share), low, longest, step)

    longest, deployment = scenario.max_model_len, model.deployment
    step = max(1, min(_TOKEN_STEP, longest // 64))
    nvme_gb_per_s, guardband = nvme_speed(deployment) or 10.0, float(model.state.guardband)
    real, decodes = ipywidgets.FloatSlider, scenario.max_batch_size - 1
    return {
        "prompt_tokens": tokens("Prompt, tokens", 1 / 4, step),
        "hbm_tokens": tokens("Prefix in HBM", 1 / 64),
        "dram_tokens": tokens("then in DRAM", 1 / 32),
        "nvme_tokens": tokens("then on NVMe", 3 / 16),
        "decodes": slider(ipywidgets.IntSlider, "Running decodes", decodes // 2, 0, decodes, 1),
        "waited_s": slider(real, "Waited, s", 0.5, 0, 30, 0.05),
        "ttft_slo_s": slider(real, "TTFT target, s", 5, 0.1, 30, 0.1),
        "guardband": slider(real, "Guardband γ", guardband, 1, max(3, guardband), 0.01),
        "nvme_gb_per_s": ipywidgets.SelectionSlider(
            options=[(f"{speed:g}", speed) for speed in sorted({*_SPEEDS, nvme_gb_per_s})],
            value=nvme_gb_per_s,
            description="NVMe, GB/s",
            style=LABEL,
        ),
    }


def _verdict(decision: Decision) -> str:
    left_s, cached = decision.budget_left_s, decision.restore_all.restored_tokens
    choice = f"restores {count(decision.chosen.restored_tokens)} of its {count(cached)} tokens cached below HBM"
    outcome = f"has {duration(left_s)} to spare" if left_s >= 0 else f"is {duration(-left_s)} over its target"
    return (
        f"The request is in Tier-{decision.tier}. It {choice if cached else 'has nothing to restore'}, and {outcome}."
    )


def _excess(situation: Situation) -> str:
    cached = situation.hbm_tokens + situation.dram_tokens + situation.nvme_tokens
    if cached <= situation.prompt_tokens:
        return ""
    return paragraph(
        f"The cached tokens add up to {count(cached)}, more than the prompt's {count(situation.prompt_tokens)}. "
        "Those beyond its end are left out."
    )


def _datasets(situation: Situation, decision: Decision) -> Datasets:
    chosen, parts, start_s = decision.chosen, [], 0.0
    durations_s = (situation.waited_s, chosen.restore_s, chosen.recompute_s, max(0.0, decision.budget_left_s))
    for part, seconds in zip(_PARTS, durations_s, strict=True):
        parts.append({"part": part, "start_s": start_s, "end_s": start_s + seconds, "seconds": seconds})
        start_s += seconds
    marked = zip(_MARKS, (chosen, decision.restore_all, decision.recompute_all), strict=True)
    return {
        "parts": parts,
        "target": [{"ttft_s": situation.ttft_slo_s}],
        "options": [
            {"restored_tokens": option.restored_tokens, "ttft_s": option.ttft_s} for option in decision.options
        ],
        "marks": [{"choice": name, **option._asdict()} for name, option in marked],
    }


def _template() -> Any:
    def colour(field: str, colours: dict[str, str]) -> alt.Color:
        return alt.Color(f"{field}:N", title=None, scale=alt.Scale(domain=list(colours), range=list(colours.values())))

    target = alt.Chart(alt.NamedData("target"))
    parts = (
        alt.Chart(alt.NamedData("parts"))
        .mark_bar(height=26)
        .encode(
            alt.X("start_s:Q", title="Time since arrival (s)"),
            alt.X2("end_s:Q"),
            colour("part", _PARTS),
            tooltip=["part:N", alt.Tooltip("seconds:Q", format=".3f")],
        )
    )
    upright, level = target.encode(x="ttft_s:Q"), target.encode(y="ttft_s:Q")
    bar = parts + upright.mark_rule(strokeDash=[4, 4]) + upright.mark_text(text="SLO", y=-6)
    axes = alt.X("restored_tokens:Q", title="Tokens restored"), alt.Y("ttft_s:Q", title="Time to first token (s)")
    curve = alt.Chart(alt.NamedData("options")).mark_line(color="#555").encode(*axes)
    marks = (
        alt.Chart(alt.NamedData("marks"))
        .mark_point(filled=True, opacity=1)
        .encode(
            *axes,
            colour("choice", _MARKS),
            # Cascade's is drawn first and larger, so that it still shows where it agrees with another.
            size=alt.when(choice=next(iter(_MARKS))).then(alt.value(380)).otherwise(alt.value(90)),
            tooltip=["choice:N", "restored_tokens:Q", alt.Tooltip("ttft_s:Q", format=".3f")],
        )
    )
    trade = curve + level.mark_rule(strokeDash=[4, 4]) + level.mark_text(text="SLO", x=16, dy=-7) + marks
    panels = bar.properties(width=_WIDTH, height=44), trade.properties(width=_WIDTH, height=220)
    return alt.vconcat(*panels).resolve_scale(color="independent")
