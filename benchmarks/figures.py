"""`cascade figures` with the engine compiled: the paper's quick, full and from the cache; and then the studies."""

import argparse
import sys
import tempfile
from pathlib import Path

from measuring import measure, report, warm_up

from cascade.cache import cache_root

PAPER, STUDIES = ((sys.executable, "-m", "cascade", "figures", group) for group in ("paper", "studies"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="keep the full reports here")
    out = parser.parse_args().out
    warm_up()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        (scratch / "engine").symlink_to((cache_root() / "engine").resolve())
        environment = {"CASCADE_CACHE_DIR": folder}
        quick = measure([*PAPER, "--quick", "--out", scratch / "quick"], environment)
        report("quick, no cached runs", quick.wall_s / 60, "min", at_most=3)
        measure([sys.executable, "-m", "cascade", "cache", "clear"], environment)
        full, again = (measure([*PAPER, "--out", out or scratch / "full"], environment) for _ in range(2))
        report("full, no cached runs", full.wall_s / 60, "min", at_most=30)
        report("  cores kept busy", full.cpu_s / full.wall_s, "")
        report("full, from the cache", again.wall_s / 60, "min", at_most=3)
        entries = list((scratch / "runs").iterdir())
        report(f"the cache's {len(entries):,} entries", sum(path.stat().st_size for path in entries) / 1e6, "MB")
        studies = measure([*STUDIES, "--out", out or scratch / "full"], environment)
        report("the studies, after those", studies.wall_s / 60, "min")


if __name__ == "__main__":
    main()
