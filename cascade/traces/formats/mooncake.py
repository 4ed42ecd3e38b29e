"""Mooncake's traces."""

from cascade.traces.formats.table import Table


class Mooncake(Table):
    name = "mooncake"
    own_names = {"arrival": "timestamp", "input": "inputlength", "output": "outputlength", "turn_id": "requestid"}
    family = "mooncake"
    mixes_models = True
    time_unit = "ms"

    def matches(self, names: set[str], is_json: bool) -> bool:
        # Its names are too common to settle the unit of time without hashes, or JSON, beside them.
        is_distinct = "hashids" in names or is_json
        return is_distinct and super().matches(names, is_json) and not names & {"arrivals", "sessionid", "createdtime"}

    def note_on_time_unit(self, column: str, is_json_with_hashes: bool) -> str | None:
        note = f"took {column} to be in milliseconds, as Mooncake, AIPerf and Dynamo write it"
        return None if is_json_with_hashes else note
