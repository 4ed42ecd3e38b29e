"""Reading flags: one for every field of a Scenario, and none given twice with different values."""

import copy
import inspect
import os
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from typer.core import TyperCommand, TyperOption

from cascade import catalog, locations, storage
from cascade.commands.reading import fields_of
from cascade.defaults import brought_defaults
from cascade.errors import CascadeError, CascadeWarning
from cascade.fields import TRACE_BOUND_FIELDS, columns_in
from cascade.scenario import LOADING_FIELDS, Scenario, load_with_policies

Function = TypeVar("Function", bound=Callable[..., None])

# Each heading of the help starts at one field and runs to the next.
_HEADINGS = {
    "trace": "Workload",
    "model": "Deployment",
    "prefill_instances": "Disaggregation",
    "hbm_kv_tokens": "KV tiers",
    "policy": "Control plane",
}
WORKLOAD_FIELDS = (*LOADING_FIELDS, *TRACE_BOUND_FIELDS, "timeout_s", "retries")
ScenarioFile = Annotated[
    Path | None, typer.Argument(metavar="[SCENARIO.yaml]", help="A scenario file. Flags override its fields.")
]
VllmCommand = Annotated[
    str | None,
    typer.Option(
        metavar="COMMAND",
        help='Read the deployment from a "vllm serve ..." line, under the vllm preset. Other flags come before it.',
        rich_help_panel="Deployment",
    ),
]
_NAMES = {"model": catalog.model_names, "hardware": catalog.hardware_names}
TRACE_HELP = (
    "A trace file, folder, archive or quoted pattern; or a name: "
    f"{', '.join(catalog.all_trace_names())}. "
    "Several files that are parts of one log make one trace. Otherwise, each becomes a class of requests."
)
_REPEATED = {
    "trace": ("[CLASS=]FILE", TRACE_HELP),
    "trace_columns": (
        "ROLE=NAME",
        "Name a column of the trace file that is not recognised, as in input=n_in or arrival_ms=sent. Can be repeated.",
    ),
    "paper_traces": (
        "VALUE",
        "Where the paper's traces come from: stand-ins (synthetic traces), bailian (the real ones, once fetched), "
        "or CLASS=FILE for each of the four classes.",
    ),
    "policy": (
        "NAME",
        f"The scheduling policy. Repeat the flag to compare several: {', '.join(catalog.policy_names)}. "
        "By default, the first four are compared; `all` compares them all.",
    ),
    "slo": (
        "CLASS=TTFT,TPOT",
        "A class's latency targets in seconds, as in chatbot=2,0.05. Repeat the flag for other classes. "
        "The class `default` stands for all of them.",
    ),
    "fallback_slo": (
        "CLASS=TTFT,TPOT",
        "Targets to use instead of derived ones, for a class that has none from --slo, the trace or the paper.",
    ),
}


class Command(TyperCommand):
    """A command that refuses two values for an option that takes one."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        # The parser keeps only an option's last value, so parse first with copies of the options that keep them all.
        singles = [copy.copy(item) for item in self.params if isinstance(item, TyperOption) and not item.multiple]
        parser = self.make_parser(ctx)
        for option in singles:
            option.multiple = True
            option.add_to_parser(parser, ctx)
        values, _, _ = parser.parse_args(list(args))
        for option in singles:
            first, *others = dict.fromkeys(values.get(str(option.name)) or [None])
            if others and option.is_flag:
                raise CascadeError(f"{option.opts[0]} and {option.secondary_opts[0]} contradict each other. Give one.")
            if others:
                raise CascadeError(f"{option.opts[0]} takes one value, but got {first!r} and {others[0]!r}. Give one.")
        return super().parse_args(ctx, args)


def unique_pairs(flag: str, pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """The keys and values of a flag that can be repeated."""
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values and values[key] != value:
            raise CascadeError(f"{flag} sets {key!r} twice, to {values[key]!r} and to {value!r}. Give it once.")
        values[key] = value
    return values


def with_scenario_flags(*only: str, has_defaults: bool = True) -> Callable[[Function], Function]:
    """Replace a command's `**flags` by these fields, or by all. Values arrive as typed, for the Scenario to check."""
    return lambda command: _with_flags(command, only or tuple(Scenario.model_fields), has_defaults)


def _with_flags(command: Function, names: tuple[str, ...], has_defaults: bool) -> Function:
    own = [item for item in inspect.signature(command).parameters.values() if item.kind != item.VAR_KEYWORD]
    flags, heading = [], None
    for name, field in Scenario.model_fields.items():
        heading = _HEADINGS.get(name, heading)
        if name not in names:
            continue
        value_type: Any = str | None
        metavar, text = (
            "VALUE",
            f"{field.description} The names are {', '.join(_NAMES[name]())}." if name in _NAMES else field.description,
        )
        if name in _REPEATED:
            value_type, (metavar, text) = list[str] | None, _REPEATED[name]
        elif field.annotation is bool:
            value_type, metavar = bool | None, ""
        elif has_defaults and field.default is not None:
            text = f"{text} Default: {field.default}."
        option = typer.Option(help=text, metavar=metavar, rich_help_panel=heading, show_default=False)
        annotation = Annotated[value_type, option]
        flags.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
    command.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
    command.__annotations__ = {item.name: item.annotation for item in (*own, *flags)}
    return command


def given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


def scenario_from(file: Path | None, flags: dict[str, Any], vllm: str | None = None) -> Scenario:
    """The flags, over a vLLM command, over a scenario file. `flags["policy"]` is the caller's to apply.

    Where it is empty, it gets the file's `policies`.
    """
    changes = {name: value for name, value in given(flags).items() if name not in _REPEATED}
    if texts := flags.get("trace_columns"):
        changes["trace_columns"] = unique_pairs(
            "--trace-columns", (pair for text in texts for pair in columns_in(text))
        )
    columns = changes.get("trace_columns", {})
    changes |= {name: _parse_traces(flags[name], columns) for name in ("trace", "paper_traces") if flags.get(name)}
    if file is not None:
        base, listed = load_with_policies(file)
        flags["policy"] = flags.get("policy") or listed
    elif "trace" in changes:
        base = Scenario()
    else:
        base = Scenario.load_file(locations.DATA / "scenarios" / "first_run.yaml")
    for field, flag in (("slo", "--slo"), ("fallback_slo", "--fallback-slo")):
        if texts := flags.get(field):
            targets = unique_pairs(flag, (pair for text in texts for pair in _parse_slo(text, flag)))
            changes[field] = {**getattr(base, field), **targets}
    changes = changes if vllm is None else fields_of(vllm, changes) | changes
    scenario = base.replace(**changes)
    if scenario.preset == "vllm" != base.preset:
        _warn_of_kept_fields(file, base.model_fields_set - changes.keys(), scenario)
    return scenario


def _warn_of_kept_fields(file: Path | None, from_file: set[str], scenario: Scenario) -> None:
    """A saved scenario lists every field, which would leave a preset nothing to fill."""
    stock = brought_defaults(dict(scenario))
    if kept := [name for name, value in stock.items() if name in from_file and getattr(scenario, name) != value]:
        message = (
            f"{file} sets {', '.join(kept)}, so those do not take vLLM's defaults. Delete them from it if they should."
        )
        warnings.warn(message, CascadeWarning, stacklevel=2)


def policies_from(scenario: Scenario, flags: dict[str, Any]) -> list[str]:
    from_file = [scenario.policy] if "policy" in scenario.model_fields_set else catalog.PAPER_POLICIES
    return list(catalog.policy_names if flags["policy"] == ["all"] else flags["policy"] or from_file)


def _parse_traces(texts: list[str], columns: dict[str, Any]) -> Any:
    """One name or path, or the field's own YAML or JSON; or the parts of one log; or else several classes."""
    pairs = [_class_and_trace(text) for text in dict.fromkeys(texts)]
    if len(pairs) == 1 and pairs[0][0] is None:
        is_inline = texts[0].startswith(("{", '["')) and not os.path.exists(texts[0])  # noqa: PTH110
        return storage.parse_yaml(texts[0]) if is_inline else texts[0]
    if all(name is None for name, _ in pairs):
        from cascade.traces.loading import are_parts_of_one_log  # here, since it imports polars

        if are_parts_of_one_log(paths := [path for _, path in pairs], columns):
            return paths
    classes = {name or Path(trace).name.partition(".")[0] or trace: trace for name, trace in pairs}
    if len(classes) < len(pairs):
        raise CascadeError("Two traces would be one class. Give each a name of its own, as in chat=a.jsonl.")
    return classes


def _class_and_trace(text: str) -> tuple[str | None, str]:
    """Both a class's name and a path may hold an equals sign, so the file that exists decides."""
    splits = [(text[:at], text[at + 1 :]) for at, letter in enumerate(text) if letter == "=" and at]
    if not splits or text.startswith(("{", '["')):
        return None, text
    found = (pair for pair in [(None, text), *splits] if os.path.exists(storage.expanded(pair[1])))  # noqa: PTH110
    return next(found, splits[-1])


def _parse_slo(text: str, flag: str) -> list[tuple[str, Any]]:
    """`CLASS=TTFT,TPOT`, of which the class and either target may be left out; or the field's own YAML or JSON."""
    try:
        if text.lstrip().startswith("{"):
            return list(dict(storage.parse_yaml(text)).items())
        name, _, seconds = text.rpartition("=")
        ttft, _, tpot = seconds.partition(",")
        targets = {key: float(value) for key, value in (("ttft_s", ttft), ("tpot_s", tpot)) if value.strip()}
    except ValueError:
        targets = {}
    if not targets:
        raise CascadeError(f"Cannot read {flag} {text!r}. Write CLASS=TTFT,TPOT in seconds, as in default=2,0.05.")
    return [(name or "default", targets)]
