"""This checkout against an earlier revision: start-up, first compile, engine time, and the results themselves."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import NamedTuple

import polars as pl
from measuring import CASCADE_RUN, REPEATS, TINY, Finished, measure, report

CHECKOUT = Path(__file__).resolve().parents[1]
RELEASE = "d7674d0"
# The others are newer than the release, or were corrected after it.
POLICIES = ("fcfs", "edf", "sjf", "cascade", "cascade-literal", "edf-demote")
ALL_POLICIES = [word for policy in POLICIES for word in ("--policy", policy)]


class Version(NamedTuple):
    source: Path
    scratch: Path

    @property
    def papers_router(self) -> list[str]:
        """The flag under which results can be compared with a revision that had no other default."""
        has_flag = "default_router" in (self.source / "cascade/scenario.py").read_text(encoding="utf-8")
        return ["--default-router", "prefix-aware"] if has_flag else []

    def run(self, *arguments: object) -> Finished:
        # An installed package has its bytecode, so both versions may write theirs.
        variables = {"CASCADE_CACHE_DIR": str(self.scratch / "cache"), "PYTHONDONTWRITEBYTECODE": ""}
        return measure([*CASCADE_RUN, *arguments], variables, self.source)  # where `python -m` looks first

    def first_run(self) -> Finished:
        shutil.rmtree(self.scratch / "cache", ignore_errors=True)
        return self.run(*TINY)

    def requests(self, *arguments: object) -> Iterator[pl.DataFrame]:
        self.run(*arguments, *ALL_POLICIES, *self.papers_router, "--out", self.scratch / "results")
        return (pl.read_parquet(self.scratch / "results" / name / "requests.parquet") for name in POLICIES)


def check_out(revision: str, folder: Path) -> Path:
    folder.mkdir()
    archive = subprocess.check_output(["git", "-C", CHECKOUT, "archive", revision])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def report_ratio(what: str, turns_s: Sequence[Sequence[float]], at_most: float) -> None:
    """Each turn has the earlier revision's time, and then ours."""
    theirs_s, ours_s = map(median, zip(*turns_s, strict=True))
    report(f"{what}: {ours_s:.2f} s against {theirs_s:.2f} s", ours_s / theirs_s, "×", at_most=at_most)


def report_process(what: str, turns: Sequence[Sequence[Finished]], at_most: float) -> None:
    report_ratio(f"{what}, wall", [[run.wall_s for run in turn] for turn in turns], at_most)
    report_ratio(f"{what}, CPU", [[run.cpu_s for run in turn] for turn in turns], at_most)


def engine_times_s(versions: Sequence[Version], *arguments: object) -> list[float]:
    """All at once on one core, so that a slow spell of the machine falls on them alike."""
    core = min(os.sched_getaffinity(0))

    def engine_s(version: Version) -> float:
        os.sched_setaffinity(0, {core})  # of this thread, and so of the process that it starts
        return float(sum(summary["engine_cpu_s"] for summary in json.loads(version.run(*arguments, "--json").stdout)))

    with ThreadPoolExecutor(len(versions)) as pool:
        return list(pool.map(engine_s, versions))


def count_differences(versions: Sequence[Version], what: str, *arguments: object) -> int:
    """The policies whose table of requests differs in any value. A column that is new does not count."""
    tables = zip(POLICIES, *(version.requests(*arguments) for version in versions), strict=True)
    differing = [
        policy
        for policy, theirs, ours in tables
        if not theirs.equals(ours.select(pl.selectors.by_name(theirs.columns, require_all=False)))
    ]
    report(f"policies whose requests differ on {what}", len(differing), "", at_most=0)
    if differing:
        print(f"  They are {', '.join(differing)}.")
    return len(differing)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", nargs="?", type=Path, help="a trace file on which to compare the results too")
    parser.add_argument("--revision", default=RELEASE, help="the git revision to compare with (default: the release)")
    parser.add_argument("--repeats", type=int, default=REPEATS, help="how many turns each version takes")
    parser.add_argument("--duration-s", type=float, help="play only this much of each trace, for a quick trial")
    options = parser.parse_args()
    window = ["--duration-s", options.duration_s] if options.duration_s else []
    turns = range(options.repeats)

    with tempfile.TemporaryDirectory() as folder:
        earlier = check_out(options.revision, Path(folder, "source"))
        versions = [Version(earlier, Path(folder, "theirs")), Version(CHECKOUT, Path(folder, "ours"))]
        report_process("first compile", [[each.first_run() for each in versions] for _ in turns], 1)
        report_process("a tiny run", [[each.run(*TINY) for each in versions] for _ in range(3 * len(turns))], 0.75)
        engine_turns_s = [engine_times_s(versions, *window) for _ in range(3 * len(turns))]
        report_ratio("engine on Mixed, four policies", engine_turns_s, 1.05)
        differences = count_differences(versions, "Mixed", *window)
        if options.trace:
            differences += count_differences(versions, options.trace.name, *window, "--trace", options.trace.resolve())
    sys.exit(bool(differences))


if __name__ == "__main__":
    main()
