"""Interactive widgets that work in any notebook, without a network. They need the `lab` extra."""

import importlib.util

from cascade.errors import CascadeError

if not importlib.util.find_spec("ipywidgets"):
    raise CascadeError('The widgets need ipywidgets. In Cascade\'s folder, run: pip install ".[lab]"')

from cascade.widgets.budget_explorer import BudgetExplorer
from cascade.widgets.inspector import Inspector
from cascade.widgets.planner import Planner
from cascade.widgets.what_if import WhatIf

__all__ = ["BudgetExplorer", "Inspector", "Planner", "WhatIf"]
