"""From files or a DataFrame to a Trace."""

import contextlib
import functools
import itertools
import math
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

from cascade import cache, storage
from cascade.errors import CascadeError
from cascade.progress import Progress, ignore_progress, progress_bar
from cascade.traces import files, mixing, text
from cascade.traces.assembly import Dated, Reading, assemble
from cascade.traces.batches import file_batches, frame_batches, is_parquet
from cascade.traces.files import File, Places, Source
from cascade.traces.formats import FORMATS
from cascade.traces.formats.cascade_parquet import is_stored, read_stored, write_stored
from cascade.traces.formats.table import listed
from cascade.traces.gathering import Batch, Rows
from cascade.traces.limits import ColumnsNotFoundError, TraceError
from cascade.traces.trace import Trace

FRAME_NAME = "DataFrame"

_DATA_SUFFIXES = {
    *(".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".log"),
    *(".gz", ".zst", ".xz", ".bz2", ".tar", ".tgz", ".zip"),
}
_SIDE_FILES = re.compile("|".join(each.side_files for each in FORMATS if each.side_files) or "(?!)")


def read_dataframe(frame: Any, reading: Reading) -> Trace:
    reader = _Reader(FRAME_NAME, reading)
    try:
        reader.add_batches(frame_batches(frame, reading.columns), "", "")
    except TraceError as error:
        raise error.in_file(FRAME_NAME, "row") from None
    return reader.trace()


def read_files(source: Source, reading: Reading) -> Trace:
    """Large files are read once, and then come from the cache until their content or `reading` changes."""
    name, found = files.name_of(source), files.files_of(source)
    try:
        with contextlib.ExitStack() as stack:
            # Only a lone file may be a pipe, which must stay open.
            lone = None if found[0].label else stack.enter_context(text.rereadable(found[0].path))

            def checksum() -> str:
                return cache.checksum(lone) if lone else files.checksum_of_files(found, cache.checksum_at)

            sha256 = checksum()
            if lone and is_parquet(lone) and is_stored(lone):
                return Trace(name, **read_stored(lone, name), file_sha256=sha256)
            sizes = (storage.expanded(file.path).stat().st_size for file in found)
            size = lone.seek(0, os.SEEK_END) if lone else sum(sizes)
            is_large = size >= cache.LARGE_FILE_BYTES or (lone is not None and files.is_archive(lone))
            store, key = cache.TraceCache(), is_large and _cache_key(name, sha256, reading)
            if key and (fields := store.read(key, lambda entry: read_stored(entry, name))):
                return Trace(name, **fields, file_sha256=sha256)
            trace = replace(_parse(found, lone, name, size, reading), file_sha256=sha256)
            if key and checksum() == sha256:  # a log may have grown meanwhile
                store.write(key, functools.partial(write_stored, vars(trace)))
                store.trim(store.limit_bytes)
            return trace
    except TraceError as error:
        raise error.in_file(name) from None


def are_one_log(paths: list[str], reading: Reading) -> bool:
    """By their first rows: whether these files are parts of one log, and not workloads to play side by side."""
    if not all(storage.expanded(path).is_file() for path in paths):
        return False
    spans, kinds, come_in_parts = [], set(), True
    for path in paths:
        try:
            with text.rereadable(path) as file:
                first = next(file_batches(file, path, reading.columns, ignore_progress), None)
            if first is None:  # such as an agent's session that never called a model
                continue
            (rows := Rows(first)).add(first, "")
        except (CascadeError, TraceError):  # of which reading it in full will tell
            return False
        kinds.add(first.kind())
        come_in_parts &= first.layout.format.comes_in_parts
        if "arrival" in (table := rows.take_table()) and len(times := table["arrival"].drop_nulls().sort()):
            spans.append((times[0], times[-1]))
    follow = all(start < later and end <= later for (start, end), (later, _) in itertools.pairwise(sorted(spans)))
    return len(kinds) == 1 and (come_in_parts or (follow and len(spans) == len(paths)))


def _cache_key(name: str, sha256: str, reading: Reading) -> str:
    return cache.key_of(sha256, reading, [each.class_of_file(Path(name).name) for each in FORMATS], _readers_version())


@functools.cache
def _readers_version() -> str:
    return cache.key_of(*(source.read_bytes() for source in sorted(Path(__file__).parent.rglob("*.py"))))


def _parse(found: list[File], lone: BinaryIO | None, name: str, size: int, reading: Reading) -> Trace:
    reader, done = _Reader(name, reading), 0
    with progress_bar("reading", size, "bytes", shown=True) as report:

        def report_from(start: int, read: int) -> None:
            report(start + read)

        for file in found:
            with contextlib.nullcontext(lone) if lone else text.rereadable(file.path) as content:
                reader.add_file(file, content, functools.partial(report_from, done))
                done += content.seek(0, os.SEEK_END)
        return reader.trace()


class _Reader:
    """Gathers the rows of any number of files. Those of one kind share a table, and so their sessions and prefixes."""

    def __init__(self, name: str, reading: Reading) -> None:
        self._reading, self._places = reading, Places(name)
        self._by_kind: dict[object, Rows] = {}
        self._stored: list[Dated] = []
        self._passed_over: dict[str, CascadeError] = {}

    def add_file(self, file: File, content: BinaryIO, report: Progress, *, may_be_archive: bool = True) -> None:
        name = f"{file.label} in {self._places.name}" if file.label else self._places.name
        files_before = len(self._places.labels)
        if not file.is_named and _SIDE_FILES.search(Path(file.path).as_posix()):
            return
        try:
            if is_parquet(content) and is_stored(content):
                self._stored.append(Dated(Trace(name, **read_stored(content, name)), None))
            elif may_be_archive and files.is_archive(content):
                for inner, member in files.members_of(content):
                    label = f"{file.label}/{inner}" if file.label else inner
                    self.add_file(File(inner, label, is_named=False), member, ignore_progress, may_be_archive=False)
                    report(content.tell())
            else:
                self.add_batches(file_batches(content, name, self._reading.columns, report), file.label, file.path)
        except (TraceError, CascadeError) as error:
            place = "row" if is_parquet(content) else "line"
            refusal = error.in_file(name, place) if isinstance(error, TraceError) else error
            is_foreign = isinstance(error, ColumnsNotFoundError) or not _looks_like_data(file.path)
            if file.is_named or not is_foreign or len(self._places.labels) > files_before:
                raise refusal from None
            self._passed_over[file.label] = refusal

    def add_batches(self, batches: Iterator[Batch], label: str, path: str) -> None:
        rows = None
        for batch in (each for each in batches if len(each.lines)):
            if rows is None:
                self._places.begin(label, batch.place)
            counted = batch._replace(lines=self._places.counted_on(batch.lines))
            try:
                rows = rows or self._by_kind.setdefault(counted.kind(), Rows(counted))
                rows.add(counted, Path(path).name)
            except TraceError as error:
                raise self._places.located(error) from None

    def trace(self) -> Trace:
        likely = sorted(filter(_looks_like_data, self._passed_over))
        if not self._by_kind and not self._stored:
            raise self._passed_over[likely[0]] if likely else CascadeError(f"{self._places.name} holds no request.")
        try:
            trace = _joined([*assemble(list(self._by_kind.values()), self._reading, self._places), *self._stored])
        except TraceError as error:
            raise self._places.located(error) from None
        count, others = len(self._places.labels) + len(self._stored), sorted(self._passed_over.keys() - {*likely})
        notes = [f"read {count:,} files as one trace"] * (count > 1) + [f"passed over {listed(others)}"] * bool(others)
        cautions = [f"found no requests in {listed(likely)}, and read the other files."] * bool(likely)
        return replace(
            trace, name=self._places.name, notes=(*notes, *trace.notes), cautions=(*cautions, *trace.cautions)
        )


def _looks_like_data(path: str) -> bool:
    return bool(_DATA_SUFFIXES & {suffix.lower() for suffix in Path(path).suffixes})


def _joined(parts: list[Dated]) -> Trace:
    """Files of several kinds: on one clock if all have dates, and else each kind from time 0."""
    traces = [part.trace for part in parts]
    if len(traces) == 1:
        return traces[0]
    formats = " + ".join(dict.fromkeys(trace.format for trace in traces))
    if not all(trace.has_arrivals for trace in traces):
        raise TraceError(f"holds files of several kinds ({formats}), and not all have arrivals. Read them apart.")
    dates_s = [part.start_s for part in parts if part.start_s is not None]
    starts_s = [date_s - min(dates_s) for date_s in dates_s] if len(dates_s) == len(parts) else [0.0] * len(parts)
    note = f"joined {len(parts)} kinds of file, which share no session or prefix"
    undated = [f"its files are of several kinds ({formats}) and not all have dates, so each kind starts at time 0."]
    return replace(
        mixing.merge(traces, starts_s),
        format=formats,
        block_size=math.gcd(*(trace.block_size or 0 for trace in traces)) or None,
        skipped=sum(trace.skipped for trace in traces),
        notes=tuple(dict.fromkeys([note, *(each for trace in traces for each in trace.notes)])),
        cautions=(*undated * (len(dates_s) < len(parts)), *(each for trace in traces for each in trace.cautions)),
        seed=next((trace.seed for trace in traces if trace.stand_in), None),
    )
