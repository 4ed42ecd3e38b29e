"""A what-if's run as a command and as a scenario file, which both work from any folder."""

import json
import shlex
from collections.abc import Sequence

from cascade import catalog
from cascade.defaults import BRINGERS
from cascade.scenario import Scenario, as_yaml, scenario_fields, stored_fields, with_absolute_paths
from cascade.traces.trace import Trace


def as_command(scenario: Scenario, policies: Sequence[str]) -> str:
    """The trace is always named, since without it the command starts from the example's load."""
    fields, words = with_absolute_paths(scenario_fields(scenario)), ["cascade", "run"]
    bringers = {name: fields[name] for name in BRINGERS & scenario.model_fields_set}
    usual = scenario_fields(Scenario())
    defaults = scenario_fields(Scenario(**bringers)) | {"trace": None, **{name: usual[name] for name in bringers}}
    for name, value in fields.items():
        flag = f"--{name.replace('_', '-')}"
        if name != "policy" and value != defaults[name]:
            text = json.dumps(value) if isinstance(value, dict | list) else str(value)
            words += [flag if value else f"--no-{flag[2:]}"] if isinstance(value, bool) else [flag, text]
    return shlex.join([*words, *(word for policy in policies for word in ("--policy", policy))])


def as_file(scenario: Scenario, policies: Sequence[str]) -> str:
    fields = with_absolute_paths(stored_fields(scenario))
    return as_yaml({"policies": list(policies), **{name: fields[name] for name in fields if name != "policy"}})


def shortcomings(scenario: Scenario, policies: Sequence[str]) -> str:
    """What an export cannot carry."""
    own = [name for name in policies if name not in catalog.BUILT_IN_POLICIES]
    is_in_memory = isinstance(scenario.trace, Trace) and scenario.trace.recipe is None
    sentences = [f"The command line does not know your own {', '.join(own)}."] * bool(own)
    sentences += ["The trace is only in memory. Write it with its save method, and name that file."] * is_in_memory
    return " ".join(sentences)
