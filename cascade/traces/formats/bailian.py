"""Alibaba's Qwen-Bailian traces, which the paper uses. Each turn names the one before it."""

import re

from cascade.traces.cells import Cells
from cascade.traces.formats.table import Table
from cascade.traces.limits import TraceError

# The paper's class is the file; a row's own `type` is its modality.
_CLASSES = {"tracea": "chatbot", "traceb": "tool-agent", "coder": "coder", "thinking": "reasoning"}
_MIXED_ROWS = "only some lines have a chat_id, so the unit of timestamp is unclear. Keep one format in each file."


class Bailian(Table):
    name = "bailian"
    own_names = {
        "arrival": "timestamp",
        "input": "inputlength",
        "output": "outputlength",
        "turn_id": "chatid",
        "previous_turn_id": "parentchatid",
    }
    absent_roles = ("session",)  # elsewhere a chat_id names a whole conversation
    time_unit = "s"
    block_size = 16

    def matches(self, names: set[str], is_json: bool) -> bool:
        return super().matches(names, is_json) and ("parentchatid" in names or (is_json and "chatid" in names))

    def class_of_file(self, file_name: str) -> str | None:
        return next((_CLASSES[word] for word in re.split("[-._]", file_name.lower()) if word in _CLASSES), None)

    def check_rows(self, cells: dict[str, Cells], earlier: Table) -> None:
        if earlier is not self:
            raise TraceError(_MIXED_ROWS, cells["input"].lines[0])
        if (ids := cells.get("turn_id")) and (has_id := ids.values.is_not_null()).n_unique() > 1:
            raise TraceError(_MIXED_ROWS, ids.lines.filter(has_id != has_id[0])[0])
