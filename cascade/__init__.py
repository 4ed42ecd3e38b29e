"""Cascade: a workbench for SLO-aware LLM serving."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from cascade import charts
    from cascade import live as live
    from cascade import widgets as widgets
    from cascade.errors import CascadeError, CascadeWarning
    from cascade.figures.figure import Figure
    from cascade.result import Result
    from cascade.runs.capacity import capacity
    from cascade.runs.comparison import Comparison, compare
    from cascade.runs.simulation import simulate
    from cascade.runs.sweep import sweep
    from cascade.runs.validation import validate
    from cascade.scenario import Scenario
    from cascade.scheduler.policies import Policy, get_policy, register_policy
    from cascade.traces.loading import load_trace
    from cascade.traces.trace import Trace

__all__ = [
    "CascadeError",
    "CascadeWarning",
    "Comparison",
    "Figure",
    "Policy",
    "Result",
    "Scenario",
    "Trace",
    "capacity",
    "charts",
    "compare",
    "get_policy",
    "load_trace",
    "register_policy",
    "simulate",
    "sweep",
    "validate",
]

# Imported on first use, so that `import cascade` costs nothing.
_HOMES = {
    "CascadeError": "errors",
    "CascadeWarning": "errors",
    "Comparison": "runs.comparison",
    "Figure": "figures.figure",
    "Policy": "scheduler.policies",
    "Result": "result",
    "Scenario": "scenario",
    "Trace": "traces.trace",
    "capacity": "runs.capacity",
    "compare": "runs.comparison",
    "get_policy": "scheduler.policies",
    "load_trace": "traces.loading",
    "register_policy": "scheduler.policies",
    "simulate": "runs.simulation",
    "sweep": "runs.sweep",
    "validate": "runs.validation",
}


def __getattr__(name: str) -> Any:
    if name in ("charts", "live", "widgets"):
        return importlib.import_module(f"cascade.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"cascade.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'cascade' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__", "live", "widgets"]
