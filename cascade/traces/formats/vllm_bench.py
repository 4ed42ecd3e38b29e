"""The result of `vllm bench serve --save-detailed`: one JSON object, with an array for each column."""

from cascade.traces.formats.table import Table
from cascade.traces.limits import TraceError
from cascade.traces.text import Record


class VllmBench(Table):
    name = "vllm-bench"
    own_names = {"arrival": "starttimes", "input": "inputlens", "output": "outputlens"}
    time_unit = "s"
    is_one_record = True

    def claims(self, record: Record) -> bool:
        return isinstance(record.get("input_lens"), list) or "request_throughput" in record

    def requests_in(self, record: Record) -> list[Record]:
        if not all(isinstance(record.get(name), list) for name in ("input_lens", "output_lens")):
            raise TraceError("is a summary of `vllm bench serve`, without its requests. Run that with --save-detailed.")
        names = [name for name in ("input_lens", "output_lens", "start_times", "errors") if name in record]
        for name in names:
            if not isinstance(record[name], list) or len(record[name]) != len(record["input_lens"]):
                raise TraceError(f"does not have one of {name} for each of its input_lens. Run the benchmark again.")
        rows = zip(*(record[name] for name in names), strict=True)
        requests = [dict(zip(names, values, strict=True)) for values in rows]
        # A failed request is skipped like any other without output.
        return [request | {"output_lens": 0} if request.get("errors") else request for request in requests]
