"""Time and memory to load traces of production size. The files take 4 GB of the temporary folder.

They are synthetic, but for WEKA's sessions: give an archive of those as the argument, or the benchmark leaves them out.
Times are CPU times, as multiples of what the same command takes on a file of one row.
"""

import io
import json
import sys
import tarfile
import tempfile
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import polars as pl
from measuring import CASCADE_RUN, REPEATS, Finished, measure, report, warm_up

import cascade
from cascade.cache import cache_root
from cascade.traces.prefix_tree import NO_RUN

TIMES = 10
BLOCK_SIZE = 16
WEEK_ROWS, WEEK_S = 27_000_000, 7 * 86_400
INSPECT = (sys.executable, "-m", "cascade", "trace", "inspect", "--json")


def write_bailian(path: Path, copies: int) -> int:
    """The Mixed stand-in with its block ids spelt out, so many times over. Returns the number of ids."""
    count = next_id = 0
    with path.open("w") as file:
        for copy in range(copies):
            trace = cascade.load_trace("mixed", seed=copy)
            tree, first_chat = trace.prefixes, copy * len(trace)
            blocks = (tree.end_tokens - tree.tokens_through(tree.parent)) // BLOCK_SIZE
            last_id = next_id + np.cumsum(blocks)
            next_id = int(last_id[-1])
            answered_by = dict(zip(tree.answer_run.tolist(), range(first_chat, first_chat + len(trace)), strict=True))
            for request, (run, tokens) in enumerate(zip(tree.prompt_run, trace.input_tokens.tolist(), strict=True)):
                parent_chat = answered_by.get(tree.parent[run], -1)
                ids = [next_id := next_id + 1] if tokens % BLOCK_SIZE else []
                while run != NO_RUN:
                    ids[:0], run = range(last_id[run] - blocks[run], last_id[run]), tree.parent[run]
                row = {
                    "chat_id": first_chat + request,
                    "parent_chat_id": parent_chat,
                    "timestamp": round(copy * 7200 + trace.arrival_s[request], 3),
                    "input_length": tokens,
                    "output_length": int(trace.output_tokens[request]),
                    "type": "text",
                    "hash_ids": ids,
                }
                file.write(f"{json.dumps(row)}\n")
                count += len(ids)
    return count


def write_azure_week(path: Path) -> None:
    """As the 2024 files have it: with a zone, and without a fraction where that is 0."""
    rng, start_us, parts = np.random.default_rng(0), int(datetime(2024, 5, 12, tzinfo=UTC).timestamp() * 1e6), 27
    rows, part_us = WEEK_ROWS // parts, WEEK_S * 10**6 // parts
    with path.open("wb") as file:
        for part in range(parts):
            moments = pl.Series(start_us + part * part_us + np.sort(rng.integers(part_us, size=rows)))
            stamps = moments.cast(pl.Datetime("us")).dt.to_string("%Y-%m-%d %H:%M:%S%.6f+00:00")
            table = {
                "TIMESTAMP": stamps.str.replace(".000000", "", literal=True),
                "ContextTokens": np.ceil(rng.lognormal(6.9, 1.0, rows).clip(max=8000)).astype(int),
                "GeneratedTokens": np.ceil(rng.lognormal(3.9, 1.2, rows).clip(max=1500)).astype(int),
            }
            pl.DataFrame(table).write_csv(file, include_header=not part)


def write_copies(archive: Path, path: Path, copies: int) -> None:
    """Every file so many times over. They hold local ids, so the copies share nothing."""
    with tarfile.open(archive) as source, tarfile.open(path, "w:gz", compresslevel=1) as target:
        for member in source:
            content = file.read() if (file := source.extractfile(member)) else b""
            for copy in range(copies if content else 0):
                target.addfile(member.replace(name=f"{copy}/{member.name}"), io.BytesIO(content))


def report_process(
    what: str, finished: Finished, start_s: float, *, most: float | None = None, most_gb: float | None = None
) -> None:
    report(what, finished.cpu_s / start_s, "×", at_most=most)
    report("  at its peak", finished.peak_gb, "GB", at_most=most_gb)


def report_growth(larger: Finished, first: Finished) -> None:
    report("  ten times as much: time", larger.cpu_s / first.cpu_s, "×", at_most=12)
    report("  ten times as much: memory", larger.peak_gb / first.peak_gb, "×", at_most=12)


def main(folder: Path, weka: Path | None) -> None:
    warm_up()
    (folder / "engine").symlink_to(cache_root() / "engine")
    empty_cache, file, tiny = {"CASCADE_CACHE_DIR": str(folder)}, folder / "trace", folder / "tiny.csv"
    tiny.write_text("arrival_s,input_tokens,output_tokens\n0,1,1\n")

    def inspect(path: Path) -> Finished:
        return measure([*INSPECT, path], empty_cache)

    def beside_start(path: Path) -> tuple[Finished, float]:
        """The start-up is timed just before and just after, since a shared machine's speed drifts."""
        before_s = [inspect(tiny).cpu_s for _ in range(REPEATS)]
        finished = inspect(path)
        return finished, float(np.median([*before_s, *(inspect(tiny).cpu_s for _ in range(REPEATS))]))

    if weka:
        first, start_s = beside_start(weka)
        report("Start-up", start_s, "s")
        report_process(f"WEKA: {json.loads(first.stdout)['requests']:,} requests", first, start_s, most=5)
        write_copies(weka, file, TIMES)
        report_growth(inspect(file), first)

    ids = write_bailian(file, 1)
    (first, start_s), again = beside_start(file), inspect(file)
    assert first.stdout == again.stdout
    report("Start-up", start_s, "s")
    what = f"Bailian: {json.loads(first.stdout)['requests']:,} requests, {ids / 1e6:.1f} million ids"
    report_process(what, first, start_s, most=10, most_gb=2)
    report("  again, from the cache", again.cpu_s / start_s, "×")
    write_bailian(file, TIMES)
    report_growth(inspect(file), first)

    write_azure_week(file)
    hour = [*CASCADE_RUN, "--trace", file, "--start-s", 86_400, "--duration-s", 3600, "--model", "llama3-70b"]
    for what in ("Azure: 27 million rows, and an hour under four policies", "  again, from the cache"):
        report_process(what, measure(hour, empty_cache), start_s, most_gb=4)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), Path(sys.argv[1]) if sys.argv[1:] else None)
