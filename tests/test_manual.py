"""The manual: its links resolve, and it lists what the package has."""

import re
import runpy
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

import nbformat
import pytest
from markdown_it import MarkdownIt

import cascade

ROOT = Path(__file__).parents[1]
PAGES = sorted((ROOT / "docs").glob("*.md"))
NOTEBOOKS = sorted([*ROOT.glob("notebooks/*.ipynb"), *ROOT.glob("notebooks/[!.]*/*.ipynb")])
MARKDOWN = MarkdownIt("commonmark").enable("table")
PAGE_MENTION = re.compile(r"(?<![\w/])docs/[\w-]+\.md(?:#[\w-]+)?")


def markdown_of(path):
    if path.suffix != ".ipynb":
        return path.read_text()
    return "\n\n".join(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "markdown")


def links_in(path):
    inline = [child for token in MARKDOWN.parse(markdown_of(path)) for child in token.children or ()]
    return [token.attrs.get("href") or token.attrs["src"] for token in inline if token.type in ("link_open", "image")]


def anchors_in(path):
    """As GitHub names them: lower case, without punctuation, and numbered where a heading repeats."""
    tokens = MARKDOWN.parse(markdown_of(path))
    headings = [tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open"]
    slugs = Counter(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{slug}-{repeat}" if repeat else slug for slug, count in slugs.items() for repeat in range(count)}


def resolves(link, source):
    address = urlsplit(link)
    if address.scheme:
        return True
    target = source.parent / unquote(address.path) if address.path else source
    return target.exists() and (not address.fragment or unquote(address.fragment) in anchors_in(target))


def broken_links(path):
    return [link for link in links_in(path) if not resolves(link, path)]


def test_the_link_check_finds_missing_files_and_anchors(tmp_path):
    (tmp_path / "other.md").write_text("# The paper's `cascade.plus`\n\n```sh\n# a comment\n```\n")
    (tmp_path / "page.md").write_text(
        "# Top\n\n[a](#top) [b](other.md#the-papers-cascadeplus) [c](https://example.org/gone) ![d](gone.png)\n\n"
        "| In a table |\n| --- |\n| [e](other.md#a-comment) [f](#bottom) |\n"
    )
    assert broken_links(tmp_path / "page.md") == ["gone.png", "other.md#a-comment", "#bottom"]


@pytest.mark.parametrize("path", [ROOT / "README.md", ROOT / "reports/README.md", *PAGES], ids=lambda path: path.name)
def test_every_link_in_a_page_resolves(path):
    assert broken_links(path) == []


def test_every_link_in_a_notebook_resolves():
    assert NOTEBOOKS
    assert [(path.name, link) for path in NOTEBOOKS for link in broken_links(path)] == []


def test_every_page_that_the_source_or_a_notebook_mentions_exists():
    kinds = (".py", ".md", ".html", ".txt", ".yaml")
    sources = [path for folder in ("cascade", "data") for path in (ROOT / folder).rglob("*")]
    sources += (ROOT / "benchmarks").glob("*")  # not deeper, where a baseline's environment is installed
    texts = {path: path.read_text() for path in [*NOTEBOOKS, *(path for path in sources if path.suffix in kinds)]}
    mentions = [(path.name, mention) for path, text in texts.items() for mention in PAGE_MENTION.findall(text)]
    assert mentions
    assert [(name, mention) for name, mention in mentions if not resolves(mention, ROOT / "README.md")] == []


def test_the_readme_links_to_every_page():
    assert {f"docs/{page.name}" for page in PAGES} - set(links_in(ROOT / "README.md")) == set()


def test_every_field_of_a_scenario_is_explained():
    first_cells = " ".join(re.findall(r"^\| (.*?) \|", (ROOT / "docs/scenarios.md").read_text(), re.MULTILINE))
    assert [name for name in cascade.Scenario.model_fields if f"`{name}`" not in first_cells] == []


def test_the_api_reference_is_current():
    generator = runpy.run_path(ROOT / "docs/api_reference.py")
    assert generator["PAGE"].read_text() == generator["render"](), "Run `make docs`, and commit docs/api.md."
