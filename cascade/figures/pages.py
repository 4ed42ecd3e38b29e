"""A report's pages. Each is one file that asks for nothing else, so it works with no network."""

import base64
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
from nbconvert import HTMLExporter

from cascade import storage
from cascade.errors import CascadeError, printable
from cascade.figures.claims import RULE, VERDICTS
from cascade.figures.figure import FORMAT_VERSION
from cascade.figures.setup import OPERATING_POINTS

Manifest = dict[str, Any]  # as `Figure.save` writes it

_DOWNLOADS = {
    **{".ipynb": "notebook", ".png": "PNG", ".svg": "SVG", ".pdf": "PDF"},
    **{".csv": "CSV", ".tex": "LaTeX", "_points.csv": "CSV of the points"},
}


def figure_page(notebook: Any, folder: Path, name: str) -> str:
    exporter = HTMLExporter(  # type: ignore[no-untyped-call]
        template_name="basic", exclude_input=True, exclude_output_prompt=True, exclude_anchor_links=True
    )
    body, _ = exporter.from_notebook_node(notebook, {"metadata": {"name": name}})
    manifest = read_manifest(folder, name)
    body = body.replace("No description has been provided for this image", "The chart; its numbers follow")
    return _render("figure.html", **manifest, body=body, downloads=_downloads(folder, name))


def write_index(folder: Path, names: Sequence[str], failures: Mapping[str, str]) -> None:
    """From every figure in the folder, so that running a few again keeps the others."""
    figures, failures = [], dict(failures)
    for name in names:
        if name not in failures and (folder / f"{name}.json").exists():
            try:
                figures.append(read_manifest(folder, name))
            except CascadeError as error:
                failures[name] = str(error)
    entries = [entry for figure in figures for entry in figure["claims"]]
    context = {
        "figures": figures,
        "failures": failures,
        "rule": RULE,
        "verdicts": VERDICTS,
        "points": OPERATING_POINTS,
        "tally": {
            point: Counter(e["verdict"] for e in entries if e["operating_point"] == point) for point in OPERATING_POINTS
        },
        "stand_in": any(entry["stand_in"] for entry in entries),
        "quick": any(entry["quick"] for entry in entries),
        "downloads": lambda name: _downloads(folder, name),
        "picture": lambda name: _picture(folder / f"{name}.png"),
        "has_page": lambda name: (folder / f"{name}.html").exists(),
    }
    storage.write_json(folder / "scorecard.json", entries)
    for page in ("index.html", "README.md"):
        storage.write_atomically(folder / page, _render(page, **context).encode())


def read_manifest(folder: Path, name: str) -> Manifest:
    path = folder / f"{name}.json"
    manifest = storage.read_json_object(path)
    storage.check_format_version(manifest.get("format_version"), FORMAT_VERSION, path)
    for key in {"figure", "title", "setting", "conclusion", "claims", "versions"} - manifest.keys():
        raise CascadeError(f"{path} is damaged: it has no {key}. Run `cascade figures {name}` to write it again.")
    return manifest


def _downloads(folder: Path, name: str) -> dict[str, str]:
    return {name + ending: label for ending, label in _DOWNLOADS.items() if (folder / (name + ending)).exists()}


def _picture(path: Path) -> str | None:
    return base64.b64encode(path.read_bytes()).decode() if path.exists() else None


def _by_claim(entries: Sequence[Manifest]) -> list[dict[str, Manifest]]:
    """Each claim's entries, by operating point."""
    claims: dict[str, dict[str, Manifest]] = {}
    for entry in entries:
        claims.setdefault(entry["id"], {})[entry["operating_point"]] = entry
    return list(claims.values())


def _as_markdown_text(text: object) -> str:
    return re.sub(r"[\\`*\[\]<>|$~&#!]|\b_|_\b", lambda match: f"\\{match[0]}", printable(text))


def _render(template: str, **context: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cascade.figures"),
        autoescape=jinja2.select_autoescape(["html"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"by_claim": _by_claim, "text": _as_markdown_text}
    return environment.get_template(template).render(**context)
