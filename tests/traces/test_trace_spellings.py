"""One trace, saved in every way that people save it."""

import bz2
import gzip
import io
import json
import lzma
import os
import sys
from datetime import UTC, datetime, timedelta

import pandas as pd
import polars as pl
import pytest

import cascade
from cascade.traces import text

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

EXPECTED = ([0.0, 0.009, 1.75], [1200, 80, 16], [5, 7, 1], ["Équipe", "=batch", "Équipe"])
COLUMNS = dict(zip(("arrival_s", "input_tokens", "output_tokens", "class"), EXPECTED, strict=True))
CLEAN = "arrival_s,input_tokens,output_tokens,class\n0.5,1200,5,Équipe\n0.509,80,7,=batch\n2.25,16,1,Équipe\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
RECORDS = pl.DataFrame(COLUMNS).to_dicts()
MOMENTS = [datetime(2024, 5, 13, 23, 59, 59, tzinfo=UTC) + timedelta(seconds=at) for at in EXPECTED[0]]


def requests_of(trace):
    classes = [trace.class_names[index] for index in trace.class_index]
    return trace.arrival_s.tolist(), trace.input_tokens.tolist(), trace.output_tokens.tolist(), classes


def parquet(frame):
    frame.write_parquet(file := io.BytesIO())
    return file.getvalue()


SPELLINGS = {
    "clean": CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "UTF-16, big-endian": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": SEMICOLONS,
    "thousands by points": SEMICOLONS.replace("1200", "1.200"),
    "thousands by commas": CLEAN.replace("1200", '"1,200"'),
    "thousands by spaces": SEMICOLONS.replace("1200", "1\u202f200,00"),
    "floats": CLEAN.replace("1200", "1200.000").replace(",80,", ",80.000,").replace(",16,", ",1.6e1,"),
    "padding": CLEAN.replace(",", " ,  ").replace("\n", " \n "),
    "quotes": "\n".join(", ".join(f'"{cell}" ' for cell in line.split(",")) for line in CLEAN.split()),
    "letter case": CLEAN.replace(
        "arrival_s,input_tokens,output_tokens,class", "Arrival (s),INPUT TOKENS,outputTokens,Class"
    ),
    "usual names": CLEAN.replace(
        "arrival_s,input_tokens,output_tokens", "timestamp_sec,prompt_tokens,completion_tokens"
    ),
    "title and empty rows": "sep=;\nRequests, week 12;;;\n\n" + SEMICOLONS.replace("\n", "\n;;;\n \n"),
    "extra columns": "\n".join(
        f"{extra},{line}," for extra, line in zip(["delay,time", "-1,x", ",y", '2,"z\nz"'], CLEAN.split(), strict=True)
    ),
    "unsorted": "\n".join(CLEAN.split()[at] for at in (0, 3, 1, 2)),
    "decomposed accent": CLEAN.replace("É", "E\u0301", 1),
    "gzip": gzip.compress(CLEAN.encode("utf-16")),
    "zstd in two frames": zstd.compress(CLEAN.encode()[:50]) + zstd.compress(CLEAN.encode()[50:]),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "JSON Lines": RECORDS,
    "JSON Lines, untidy": "# exported\n"
    + "\r\n\r\n".join(json.dumps({f" {key.upper()}": str(value) for key, value in row.items()}) for row in RECORDS),
    "nested JSON": [
        {**row, "input_tokens": {}, "usage": {"prompt_tokens": row["input_tokens"]}, "text": "\ud83d"}
        for row in RECORDS
    ],
    "JSON list": json.dumps(RECORDS, indent=1),
    "JSON list in an object": json.dumps({"requests": RECORDS}),
    "Parquet": parquet(pl.DataFrame(COLUMNS).cast({"input_tokens": pl.Float32, "class": pl.Categorical})),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_requests(read, spelling):
    assert requests_of(read(SPELLINGS[spelling])) == EXPECTED


@pytest.mark.parametrize(("spelling", "name"), [("clean", "trace.csv.gz"), ("gzip", "trace.csv"), ("xz", "trace.zst")])
def test_a_files_name_does_not_decide_how_it_is_unpacked(read, spelling, name):
    assert requests_of(read(SPELLINGS[spelling], name)) == EXPECTED


@pytest.mark.parametrize("packer", [gzip, bz2, lzma, zstd])
def test_a_compressed_file_that_is_cut_short_or_damaged_is_refused(read, packer):
    packed = packer.compress(CLEAN.encode() * 9)
    for content in (packed[:-9], packed[:6] + b"\xff" * 8 + packed[14:]):
        with pytest.raises(cascade.CascadeError, match="trace is damaged or cut short"):
            read(content)


@pytest.mark.parametrize(
    ("write", "note"),
    [
        (lambda moment: moment.isoformat(), None),
        (lambda moment: f"{moment:%Y-%m-%d %H:%M:%S.%f}0", None),
        (lambda moment: f"{moment:%Y/%m/%dT%H:%M:%S,%f}Z", None),
        (
            lambda moment: f"{moment + timedelta(hours=2):%Y-%m-%d %H:%M:%S.%f}+0200" if moment.day == 14 else moment,
            None,
        ),
        (lambda moment: f"{moment:%d.%m.%Y %H:%M:%S.%f} UTC", None),
        (lambda moment: f"{moment:%m/%d/%Y %I:%M:%S.%f %p}", "the month comes first"),
        (lambda moment: f"{moment:%d/%m/%Y %H:%M:%S.%f}", "the day comes first"),
        (lambda moment: moment.timestamp(), "in seconds since 1970"),
        (lambda moment: round(moment.timestamp() * 1e3), "in milliseconds since 1970"),
        (lambda moment: round(moment.timestamp() * 1e6), "in microseconds since 1970"),
        (lambda moment: round(moment.timestamp() * 1e3) * 10**6, "in nanoseconds since 1970"),
    ],
)
def test_every_way_to_write_a_time_gives_the_same_arrivals(read, write, note):
    trace = read("\n".join(["timestamp;input_tokens;output_tokens", *(f"{write(moment)};1;1" for moment in MOMENTS)]))
    assert trace.arrival_s.tolist() == EXPECTED[0]
    assert [note in each for each in trace.notes] == ([True] if note else [])


@pytest.mark.parametrize(
    "frame",
    [
        pl.DataFrame(COLUMNS),
        pl.LazyFrame(COLUMNS | {"arrival_s": MOMENTS}),
        pl.DataFrame(COLUMNS | {"arrival_s": [timedelta(seconds=at) for at in EXPECTED[0]]}),
        pl.DataFrame(COLUMNS).select("arrival_s", "class", usage=pl.struct("input_tokens", "output_tokens")),
        pd.DataFrame(COLUMNS).reindex(range(4)),
        pd.DataFrame(COLUMNS).convert_dtypes().astype({"class": "category"}),
        pd.DataFrame(COLUMNS, pd.DatetimeIndex(MOMENTS).tz_convert("+05:30")).drop(columns="arrival_s"),
    ],
)
def test_a_dataframe_gives_the_same_requests(frame):
    assert requests_of(cascade.load_trace(frame)) == requests_of(cascade.Scenario(trace=frame).trace) == EXPECTED


def test_hashes_are_the_same_in_every_container(read):
    ids = [[2**63 + 1, 2], [2**63 + 1, 3], [2**63 + 2, 2]]
    columns = {"timestamp": [0, 1, 2], "input_length": [128] * 3, "output_length": [1] * 3, "hash_ids": ids}
    frame, pandas = pl.DataFrame(columns, schema_overrides={"hash_ids": pl.List(pl.UInt64)}), pd.DataFrame(columns)
    traces = [
        read(frame.to_dicts()),
        read(parquet(frame)),
        read(pandas.to_csv()),
        *map(cascade.load_trace, (frame, pandas)),
    ]
    assert {(trace.format, trace.duration_s, trace.ideal_hit_rate) for trace in traces} == {("mooncake", 0.002, 1 / 6)}


def test_a_faulty_dataframe_is_refused_by_row():
    with pytest.raises(cascade.CascadeError, match="DataFrame, row 2: input_tokens is empty"):
        cascade.load_trace(pd.DataFrame(COLUMNS | {"input_tokens": [1, None, 3]}))


@pytest.mark.parametrize("spelling", ["CRLF", "UTF-16", "extra columns", "JSON Lines", "JSON list"])
def test_it_does_not_matter_where_a_file_is_cut_into_pieces(read, monkeypatch, spelling):
    for characters in range(1, 120, 7):
        monkeypatch.setattr(text, "_PIECE_BYTES", characters + 2 * (spelling == "JSON list"))
        assert requests_of(read(SPELLINGS[spelling])) == EXPECTED


def test_keys_and_faults_are_found_in_later_pieces(read, monkeypatch):
    monkeypatch.setattr(text, "_PIECE_BYTES", 100)
    rows = [{"timestamp": at, "input_length": 64, "output_length": 1} for at in range(9)]
    trace = read([*rows, *[rows[-1] | {"hash_ids": [1], "tenant": "late"}] * 2])
    assert (trace.ideal_hit_rate, trace.tenant_names) == (1 / 11, ("default", "late"))
    assert "found no block ids for 9 requests" in trace.notes[-1]
    with pytest.raises(cascade.CascadeError, match="line 32: input_tokens"):
        read(CLEAN + "3,1,1,a\n" * 27 + "4,x,1,a")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no path for a pipe's descriptor")
def test_a_pipe_is_read_like_a_file():
    reading, writing = os.pipe()
    with os.fdopen(writing, "wb") as pipe, os.fdopen(reading):
        pipe.write(gzip.compress(CLEAN.encode()))
        pipe.close()
        assert requests_of(cascade.load_trace(f"/dev/fd/{reading}")) == EXPECTED


@pytest.mark.parametrize(
    "form",
    [
        *("%d %b %Y %H:%M:%S", "%d-%b-%Y %H:%M", "%d %B %Y, %H:%M:%S UTC", "%B %d, %Y at %I:%M %p"),
        *("[%d/%b/%Y:%H:%M:%S +0100]", "%a, %d %b %Y %H:%M:%S GMT", "%b %d, %Y @ %H:%M:%S.000"),
        *("%a %b %d %H:%M:%S %Y", "%a %b %d %H:%M:%S UTC %Y", "%d %b %Y"),
    ],
)
def test_a_month_may_be_named(read, form):
    moments = [datetime(2023, 11, 30, 18, 15), datetime(2023, 12, 1, 6, 45)]
    rows = [f'"{moment:{form}}",10,2' for moment in moments]
    trace = read("\n".join(["timestamp,input_tokens,output_tokens", *rows]))
    assert trace.duration_s == 3600 * (12.5 if "%M" in form else 24)
