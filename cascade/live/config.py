"""The operator's `cascade.yaml`, and what the hook makes of a request's `vllm_xargs`."""

import math
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, PositiveInt, ValidationError, field_validator, model_validator

from cascade import catalog, storage
from cascade.errors import CascadeError, unknown_name
from cascade.fields import Real, Settings, Slo
from cascade.scenario import Scenario
from cascade.traces.trace import DEFAULT_CLASS, EXTRA_COLUMNS

FORMAT_VERSION = 1
LONGEST_TARGET_S = 86_400.0

# These mean what they do in a Scenario, which checks them.
_SCENARIO_FIELDS = {
    *("hardware", "model", "preset", "weights", "kv_dtype", "dram_gb_per_s", "nvme_gb_per_s"),
    *("policy", "guardband", "tier2_share"),
}
_READS_TPOT = ("cascade-plus", "qoserve", "scorpio")
_FLAG = """--additional-config '{"cascade": {"config": "cascade.yaml"}}'"""

CLASS_KEY = "cascade_class"
TARGET_KEY, TPOT_KEY = "cascade_ttft_s", "cascade_tpot_s"
SESSION_KEY, TURN_KEY, EXTRA_KEY = "cascade_session", "cascade_turn", "cascade_extra"
LABEL_NUMBERS = 2**31  # as many as a request's record can hold

# What a gateway may say of a request, in the order in which these decide its class. Each has the key `cascade_NAME`.
GATEWAY_LABELS = ("tenant", "objective", "service_tier", "priority")
# The stop reason of a request that the hook has turned away.
TURNED_AWAY = "cascade_turned_away"

FALLBACKS = ("missing", "unknown_class", "invalid_target", "forbidden_target", "clamped_target")


class Choice(NamedTuple):
    class_name: str
    ttft_s: float
    fallback: str | None  # why the client did not get what it asked for


class Labels(NamedTuple):
    """What a client tells the policy's hooks about its request."""

    session: int | None
    turn: int
    extra: list[float]
    tpot_s: float | None = None


class ClassFacts(NamedTuple):
    number: int
    tpot_s: float


class ClientTargets(Settings):
    """Whether a request may bring its own TTFT target, and the range into which that is moved."""

    allow: bool = True
    min_s: Real = Field(0.0, ge=0)
    max_s: Real = Field(3600.0, gt=0, le=LONGEST_TARGET_S)

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.min_s > self.max_s:
            raise ValueError(f"client_targets: min_s ({self.min_s:g}) is above max_s ({self.max_s:g}).")
        return self


class Config(Settings):
    """The contents of `cascade.yaml`. Fields that a Scenario also has mean what they do there."""

    hardware: str
    model: str | None = None
    preset: str | None = None
    weights: str | None = None
    kv_dtype: str | None = None
    dram_gb_per_s: Real | None = None
    nvme_gb_per_s: Real | None = None
    policy: str = "cascade"
    guardband: Real | None = None
    tier2_share: Real | None = Field(None, gt=0)  # at zero, Tier-2 could wait for ever
    slo: Mapping[str, Slo]
    default_class: str = DEFAULT_CLASS
    client_targets: ClientTargets = ClientTargets()
    class_by: Mapping[str, Mapping[str, str]] = {}
    mode: Literal["on", "shadow"] = "on"
    tier2_wait_s: Real | None = Field(None, gt=0)
    reserved_slots: Mapping[str, PositiveInt] = {}
    self_correct: bool = True
    decision_log: str | None = None
    request_log: str | None = None
    log_key: str | None = Field(None, repr=False)

    def scenario(self, **engine_settings: Any) -> Scenario:
        """What the simulator would be given for this server."""
        return Scenario(**self.model_dump(include=_SCENARIO_FIELDS, exclude_none=True), **engine_settings)

    @field_validator("mode", mode="before")
    @classmethod
    def _as_typed(cls, mode: object) -> object:
        """YAML reads a bare `on` as true."""
        return "on" if mode is True else "shadow" if mode in catalog.SHADOW_MODES else mode

    @field_validator("class_by", mode="before")
    @classmethod
    def _with_values_as_text(cls, class_by: Any) -> Any:
        """A header is text, whereas YAML reads a priority, or a tenant's id, as a number."""
        if not (isinstance(class_by, Mapping) and all(isinstance(each, Mapping) for each in class_by.values())):
            return class_by
        return {label: {str(value): name for value, name in each.items()} for label, each in class_by.items()}

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.default_class not in self.slo:
            if self.slo and "default_class" in self.model_fields_set:
                raise unknown_name("default_class", self.default_class, self.slo)
            raise ValueError("Give slo a class named `default`, or name one of its classes as default_class.")
        for name, targets in self.slo.items():
            if targets.ttft_s is None or targets.ttft_s > LONGEST_TARGET_S:
                raise ValueError(f"slo.{name} needs a ttft_s, of at most {LONGEST_TARGET_S:,.0f} seconds.")
            if targets.tpot_s is None and self.policy in _READS_TPOT:
                raise ValueError(f"slo.{name} needs a tpot_s, since {self.policy} schedules by that target.")
        for label in self.class_by.keys() - GATEWAY_LABELS:
            raise unknown_name("key of class_by", label, GATEWAY_LABELS)
        named = {*self.reserved_slots, *(name for each in self.class_by.values() for name in each.values())}
        for name in named - self.slo.keys():
            raise unknown_name("class", name, self.slo)
        if self.request_log and self.request_log == self.decision_log:
            raise ValueError("request_log and decision_log have different formats. Give each its own file.")
        return self


def config_from(additional_config: object) -> Config:
    given = given_in(additional_config)
    return load_config(given) if isinstance(given, str) else _checked(lambda: dict(given), "--additional-config")


def given_in(additional_config: object) -> str | dict[str, Any]:
    """The file that vLLM's `--additional-config` names, or the fields that it holds in the file's place."""
    section = additional_config.get("cascade") if isinstance(additional_config, Mapping) else None
    if not (isinstance(section, Mapping) and set(section) == {"config"} and isinstance(section["config"], str | dict)):
        raise CascadeError(f"Cascade takes one setting, the path of its config file. Start vLLM with {_FLAG}")
    given: str | dict[str, Any] = section["config"]
    return given


def load_config(path: storage.PathLike) -> Config:
    text = storage.read_text(path)
    return _checked(lambda: storage.parse_yaml(text), path)


def _checked(read: Callable[[], object], path: storage.PathLike) -> Config:
    try:
        fields = read()
        if not isinstance(fields, dict):
            raise CascadeError("The config is a mapping of fields, such as `hardware: server.json`.")
        storage.check_format_version(fields.pop("format_version", 1), FORMAT_VERSION, "The config")
        config = Config.model_validate(_with_paths_from(storage.expanded(path).parent, fields))
        config.scenario()
    except ValidationError as error:
        raise CascadeError(f"{path}: {storage.describe_invalid(error)}") from None
    except (CascadeError, RuntimeError) as error:  # the second is from a ~ that names nobody
        raise CascadeError(f"{path}: {error}") from None
    return config


def _with_paths_from(folder: Path, fields: dict[Any, Any]) -> dict[Any, Any]:
    """Paths start at the config's folder, since a service's working directory is rarely chosen."""
    paths = {
        name: str((folder / Path(value).expanduser()).absolute())
        for name, value in fields.items()
        if isinstance(value, str)
        and (name in ("decision_log", "request_log") or (name in ("hardware", "model") and catalog.is_path(value)))
        and not (name == "model" and catalog.is_hub_id(value) and not (folder / value).exists())
    }
    return {**fields, **paths}


def class_facts(config: Config) -> dict[str, ClassFacts]:
    """A class without a TPOT target bears steps of any length."""
    return {
        name: ClassFacts(number, slo.tpot_s or LONGEST_TARGET_S)
        for number, (name, slo) in enumerate(config.slo.items())
    }


def choose(config: Config, xargs: object) -> Choice:
    """Never raises: an exception here would end the engine for everyone."""
    asked = xargs if isinstance(xargs, Mapping) else {}
    name, target, fallback = _mapped_class(config, asked) or asked.get(CLASS_KEY), asked.get(TARGET_KEY), None
    if name is None:
        name, fallback = config.default_class, "missing" if target is None else None
    elif not (isinstance(name, str) and name in config.slo):
        name, fallback = config.default_class, "unknown_class"
    own_s, complaint = (None, None) if target is None else _own_target_s(target, config.client_targets)
    return Choice(name, own_s or config.slo[name].ttft_s or LONGEST_TARGET_S, complaint or fallback)


def _mapped_class(config: Config, asked: Mapping[str, object]) -> str | None:
    for label in GATEWAY_LABELS:
        value = asked.get(f"cascade_{label}")
        if isinstance(value, str | int) and (name := config.class_by.get(label, {}).get(str(value))):
            return name
    return None


def labels_from(xargs: object) -> Labels:
    """Never raises, either. What is missing or unusable is left at its default."""
    asked = xargs if isinstance(xargs, Mapping) else {}
    session, turn, extra = asked.get(SESSION_KEY), _number(asked.get(TURN_KEY)), asked.get(EXTRA_KEY, [])
    if isinstance(session, str):
        session = zlib.crc32(session.encode(errors="backslashreplace"))
    numbers = [_number(value) for value in (extra if isinstance(extra, list) else [extra])[:EXTRA_COLUMNS]]
    return Labels(
        session % LABEL_NUMBERS if isinstance(session, int) else None,
        int(turn) if 0 <= turn < LABEL_NUMBERS else 0,
        numbers + [0.0] * (EXTRA_COLUMNS - len(numbers)),
        tpot_s if 0 < (tpot_s := _number(asked.get(TPOT_KEY))) <= LONGEST_TARGET_S else None,
    )


def _number(value: object) -> float:
    """NaN for what is none."""
    try:
        return float(value) if isinstance(value, str | int | float) and not isinstance(value, bool) else math.nan
    except (ValueError, OverflowError):
        return math.nan


def _own_target_s(value: object, rules: ClientTargets) -> tuple[float | None, str | None]:
    if not rules.allow:
        return None, "forbidden_target"
    seconds = _number(value)
    if not 0 < seconds <= LONGEST_TARGET_S:
        return None, "invalid_target"
    bounded_s = min(max(seconds, rules.min_s), rules.max_s)
    return bounded_s, None if bounded_s == seconds else "clamped_target"
