"""Tables for a terminal, a notebook and a spreadsheet."""

import re

import polars as pl
import pytest

from cascade.charts import tables
from cascade.charts.tables import Listing, Page, Row

MARKUP, ESCAPED = "<img src=x>&\x1b[2J", "&lt;img src=x&gt;&amp;\\x1b[2J"
PAGE = Page([MARKUP, MARKUP], [MARKUP], [[Row(MARKUP, [MARKUP])]], [MARKUP])


@pytest.mark.parametrize(
    ("show", "places"),
    [
        (lambda: tables.as_html(PAGE), 6),
        (Listing([MARKUP, MARKUP], [[MARKUP, MARKUP]])._repr_html_, 4),
        (Listing([], [], MARKUP)._repr_html_, 1),
    ],
    ids=["page", "listing", "empty listing"],
)
def test_text_is_escaped_in_every_place(show, places):
    assert show().count(ESCAPED) == places


def test_no_control_character_reaches_a_terminal():
    assert tables.as_text(PAGE).count("<img src=x>&\\x1b[2J") == 6
    assert repr(Listing([MARKUP], [[MARKUP]])).count("<img src=x>&\\x1b[2J") == 2


def test_numbers_are_listed_in_their_units_with_their_intervals():
    figures = {"policy": "fcfs", "miss_rate": 0.25, "miss_rate_low": 0.2, "miss_rate_high": 0.3, "ttft_s": 0.0421}
    listing = tables.list_numbers(pl.DataFrame([figures | {"gain_ratio": None}]))
    header, cells = ["policy", "miss_rate", "ttft_s", "gain_ratio"], ["fcfs", "25.0% (20.0% to 30.0%)", "42.1 ms", "–"]
    assert repr(listing).splitlines() == [" | ".join(header), " | ".join(cells)]
    assert re.findall("<th [^>]*>(.*?)</th>", listing._repr_html_()) == header
    assert re.findall("<td [^>]*>(.*?)</td>", listing._repr_html_()) == cells


def test_a_spreadsheet_reads_no_text_as_a_formula():
    table = pl.DataFrame({"class": ["=1+1", " @x", "-2", "a=b"], "budget_s": [-1.5] * 4})
    assert tables.as_csv(table).decode().splitlines()[1:] == ["'=1+1,-1.5", "' @x,-1.5", "'-2,-1.5", "a=b,-1.5"]
