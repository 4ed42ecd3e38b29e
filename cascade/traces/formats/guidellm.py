"""The report of guidellm, which lists each benchmark's requests by their status."""

from typing import Any

import polars as pl

from cascade.traces.formats.log import Log, without_idle_sessions
from cascade.traces.formats.table import Caution, objects_in
from cascade.traces.text import Record

_STATUSES = ("successful", "incomplete", "errored")


class GuideLlm(Log):
    name = "guidellm"
    own_names = {
        "arrival": "requeststarttime starttime infotimingsrequeststart",
        "end": "requestendtime endtime infotimingsrequestend",
        "session": "infoconversationid",
        "success": "guidellmsuccess",
        "kind": "guidellmbenchmark",
        "total": "guidellmunlisted",
    }
    time_unit = "s"

    def matches(self, names: set[str], is_json: bool) -> bool:
        return "guidellmbenchmark" in names

    def claims(self, record: Record) -> bool:
        benchmarks = record.get("benchmarks")
        return isinstance(benchmarks, list) and any(
            _at(each, "requests", "successful") is not None for each in benchmarks
        )

    def requests_in(self, record: Record) -> list[Record]:
        rows = []
        for number, benchmark in enumerate(objects_in(record, "benchmarks")):
            listed = benchmark["requests"] if isinstance(benchmark.get("requests"), dict) else {}
            total = _at(benchmark, "metrics", "request_totals", "successful") or _at(
                benchmark, "request_totals", "successful"
            )
            unlisted = max(0, total - len(objects_in(listed, "successful"))) if isinstance(total, int) else 0
            shared = {"guidellm_benchmark": number, "guidellm_unlisted": unlisted}
            for status in _STATUSES:
                rows += [
                    each | shared | {"guidellm_success": status == "successful"} for each in objects_in(listed, status)
                ]
        return rows

    def settle(self, table: pl.DataFrame, notes: list[str]) -> pl.DataFrame:
        if unlisted := table.unique("kind")["total"].sum():
            problem = f"it lists only a sample of its requests, without {unlisted:,} others, so the load is too low."
            notes.append(Caution(problem))
        if (count := table["kind"].n_unique()) > 1:
            notes.append(f"plays the report's {count} benchmarks one after another, as they ran")
        return without_idle_sessions(table)


def _at(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value
