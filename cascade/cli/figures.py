"""`cascade figures`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from cascade import catalog
from cascade.errors import CascadeError

FAILED = 1


class RepeatedPairs(TyperCommand):
    """Typer has no option that repeats and takes two words, so `-p KEY VALUE` is passed on as `-p KEY=VALUE`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        joined: list[str] = []
        for word in args:
            if joined[-2:-1] in (["-p"], ["--parameter"]) and "=" not in joined[-1]:
                joined[-1] += f"={word}"
            else:
                joined.append(word)
        return super().parse_args(ctx, joined)


def figures(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="NAME", help="Such as fig08, tables or ablation; or paper, or studies. By default, all."
        ),
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="A short window of each trace, and one seed.")] = False,
    bailian: Annotated[
        bool, typer.Option("--bailian", help="The paper's own traces, once `cascade trace fetch bailian` has them.")
    ] = False,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Write the reports here.")] = Path("reports"),
    parameter: Annotated[
        list[str] | None,
        typer.Option(
            "--parameter",
            "-p",
            metavar="KEY VALUE",
            help="Set models, traces, policies, operating_point, seeds, backend or overrides. Lists take commas.",
        ),
    ] = None,
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Simulate on this Dask cluster.")] = None,
) -> None:
    """Regenerate the paper's figures, with a scorecard of its claims, and the studies that go beyond it."""
    from cascade.figures.build import build
    from cascade.figures.plan import parse_value, plan

    given = {}
    for key, has_value, text in (pair.partition("=") for pair in parameter or []):
        key = key.replace("-", "_")
        if not has_value or key in given:
            raise CascadeError(f"Give {key} once, with a value. Lists take commas, as in -p policies fcfs,cascade.")
        given[key] = parse_value(key, text)
    if bailian and isinstance(overrides := given.setdefault("overrides", {}), dict):
        overrides["paper_traces"] = catalog.BAILIAN
    flags = {"quick": quick, **({"scheduler": scheduler} if scheduler else {})}
    tasks = plan(names or [], flags | given)
    failures = build(tasks, out.expanduser())
    print(out / "index.html")
    if failures:
        print(
            f"error: {', '.join(failures)} failed. Each left its traceback in {out}, as NAME.failed.ipynb.",
            file=sys.stderr,
        )
        raise typer.Exit(FAILED)
