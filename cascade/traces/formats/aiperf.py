"""AIPerf's and Dynamo's traces: Mooncake's, with sessions whose later turns may have a delay for a timestamp."""

from cascade.traces.formats.mooncake import Mooncake


class AIPerf(Mooncake):
    name = "aiperf"
    own_names = {
        "arrival": "timestamp createdtime",
        "delay": "delay delayms",
        "turn_id": "requestid",
        "context_mode": "contextmode",
    }
    may_hold_new_text = True
    usual_delay_s = 0.0

    def matches(self, names: set[str], is_json: bool) -> bool:
        has_lengths = {"inputlength", "outputlength"} <= names
        has_delays = "sessionid" in names and bool(names & {"delay", "delayms"})
        return "arrivals" not in names and ("hashids" in names or (is_json and (has_lengths or has_delays)))

    def note_on_time_unit(self, column: str, is_json_with_hashes: bool) -> str | None:
        return super().note_on_time_unit(column, is_json_with_hashes=False)
