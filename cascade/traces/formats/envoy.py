"""The access logs of Envoy AI Gateway, in JSON."""

from cascade.traces.formats.log import Log
from cascade.traces.formats.opentelemetry import GEN_AI_NAMES

_INPUT = f"{GEN_AI_NAMES['input']} llminputtoken"


class Envoy(Log):
    name = "envoy"
    own_names = {
        **GEN_AI_NAMES,
        "input": _INPUT,
        "whole_input": _INPUT,
        "output": f"{GEN_AI_NAMES['output']} llmoutputtoken",
        "arrival": "starttime",
        "latency": "duration",
    }
    absent_roles = ("cached_tokens",)
    time_unit = "ms"
    failed_statuses = ("0",)  # the client left before any response
    comes_in_parts = True

    def matches(self, names: set[str], is_json: bool) -> bool:
        return bool(names & {*_INPUT.split()} and names & {"responsecode", "responseflags", "xenvoyoriginpath"})
